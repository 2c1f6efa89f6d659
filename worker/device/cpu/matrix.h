/* Views into matrices in host memory. */
#pragma once

#include "base/numbers.h"
#include "worker/device/device.h"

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

/* The same for a matrix of any type. */
static inline void *matrix_address(troupe_matrix matrix, size_t row, size_t column)
{
    size_t index = matrix_is_transposed(matrix) ? column * matrix.stride + row : row * matrix.stride + column;
    return (char *)matrix.data + index * type_size(matrix.type);
}

static inline troupe_matrix matrix_over(float *floats, size_t rows, size_t columns)
{
    return (troupe_matrix){floats, rows, columns, .stride = columns, .type = TROUPE_FLOAT32};
}

static inline troupe_matrix matrix_rows(troupe_matrix matrix, struct range rows)
{
    matrix.data = matrix_address(matrix, rows.first, 0);
    matrix.rows = rows.count;
    return matrix;
}

static inline troupe_matrix matrix_columns(troupe_matrix matrix, struct range columns)
{
    matrix.data = matrix_address(matrix, 0, columns.first);
    matrix.columns = columns.count;
    return matrix;
}
