/* A view of a matrix in the memory of the worker's device. */
#ifndef TROUPE_MATRIX_H
#define TROUPE_MATRIX_H

#include <stddef.h>
#include <stdint.h>

/* With a 16-bit trainer.precision, parameters have one of the last two types, and narrow buffers may.
 * Everything else that a model sees stays 32-bit. */
enum { TROUPE_FLOAT32 = 1, TROUPE_INT32 = 2, TROUPE_BFLOAT16 = 3, TROUPE_FLOAT16 = 4 };

enum {
    TROUPE_TRANSPOSED = 1, /* element (i, j) lies at data[j * stride + i], not data[i * stride + j] */
    TROUPE_ACCUMULATE = 2, /* add to the contents; without this flag they are undefined, so overwrite */
    TROUPE_NARROW = 4,     /* it is a narrow buffer, whatever its type is in this job */
};

/* Passed by value, so its layout cannot change within a major version. */
typedef struct troupe_matrix {
    void *data;
    size_t rows, columns, stride;
    uint32_t type, flags; /* keep the flags that you do not know */
} troupe_matrix;

/* The same memory, seen transposed. */
static inline troupe_matrix troupe_transposed(troupe_matrix matrix)
{
    size_t rows = matrix.rows;
    matrix.rows = matrix.columns;
    matrix.columns = rows;
    matrix.flags ^= TROUPE_TRANSPOSED;
    return matrix;
}

#endif
