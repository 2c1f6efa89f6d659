/* The types of number that files hold. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { MAX_DIMENSIONS = 8 };

struct element {
    enum { ELEMENT_UNSIGNED, ELEMENT_SIGNED, ELEMENT_FLOAT, ELEMENT_BFLOAT } kind;
    size_t size; /* 1, 2, 4 or 8; a float has at least 2 */
    bool big_endian;
};

/* `bytes` need not be aligned. */
double element_read(struct element element, const unsigned char *bytes);

/* Reads `count` adjacent ones. */
void elements_read(struct element element, const unsigned char *bytes, size_t count, float *out);

bool floats_are_finite(const float *values, size_t count);

/* The index of the first that is NaN, infinite or beyond single precision; `count` if none is. */
size_t elements_find_unusable(struct element element, const unsigned char *bytes, size_t count);

/* The product of the dimensions and `size`. False if it overflows. */
bool shape_bytes(const size_t *shape, size_t rank, size_t size, size_t *out);
