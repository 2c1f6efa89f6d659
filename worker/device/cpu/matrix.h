/* Views into matrices of floats in host memory. */
#pragma once

#include "base/numbers.h"

#include <troupe/matrix.h>

#include <stdbool.h>

static inline bool matrix_is_transposed(troupe_matrix matrix)
{
    return matrix.flags & TROUPE_TRANSPOSED;
}

static inline float *matrix_at(troupe_matrix matrix, size_t row, size_t column)
{
    return (float *)matrix.data +
           (matrix_is_transposed(matrix) ? column * matrix.stride + row : row * matrix.stride + column);
}

static inline troupe_matrix matrix_rows(troupe_matrix matrix, struct range rows)
{
    matrix.data = matrix_at(matrix, rows.first, 0);
    matrix.rows = rows.count;
    return matrix;
}

static inline troupe_matrix matrix_columns(troupe_matrix matrix, struct range columns)
{
    matrix.data = matrix_at(matrix, 0, columns.first);
    matrix.columns = columns.count;
    return matrix;
}
