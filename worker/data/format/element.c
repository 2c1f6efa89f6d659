#include "worker/data/format/element.h"

#include "base/floats.h"
#include "base/numbers.h"

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "files are read and written as little-endian memory");

double element_read(struct element element, const unsigned char *bytes)
{
    uint64_t bits = 0, sign = 0x80;
    for (size_t i = 0; i < element.size; i++) {
        bits |= (uint64_t)bytes[element.big_endian ? element.size - 1 - i : i] << (8 * i);
        sign <<= i ? 8 : 0;
    }

    if (element.kind == ELEMENT_UNSIGNED)
        return (double)bits;
    if (element.kind == ELEMENT_SIGNED)
        return (double)(int64_t)((bits ^ sign) - sign);
    if (element.kind == ELEMENT_BFLOAT)
        return float_from_bfloat((uint16_t)bits);
    if (element.size == 2)
        return float_from_half((uint16_t)bits);
    if (element.size == 4)
        return float_from_bits((uint32_t)bits);

    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

void elements_read(struct element element, const unsigned char *restrict bytes, size_t count,
                   float *restrict out)
{
    bool is_native_float = element.kind == ELEMENT_FLOAT && !element.big_endian;
    if (is_native_float && element.size == sizeof(float)) {
        memcpy(out, bytes, count * sizeof(float));
    } else if (is_native_float && element.size == sizeof(double)) {
        for (size_t i = 0; i < count; i++) {
            double value;
            memcpy(&value, bytes + i * sizeof value, sizeof value);
            out[i] = (float)value;
        }
    } else if (element.kind == ELEMENT_UNSIGNED && element.size == 1) {
        for (size_t i = 0; i < count; i++)
            out[i] = bytes[i];
    } else {
        for (size_t i = 0; i < count; i++)
            out[i] = (float)element_read(element, bytes + i * element.size);
    }
}

/* With no early exit, so that it is vectorised. */
bool floats_are_finite(const float *values, size_t count)
{
    int are_finite = 1;
    for (size_t i = 0; i < count; i++)
        are_finite &= fabsf(values[i]) <= FLT_MAX;
    return are_finite;
}

size_t elements_find_unusable(struct element element, const unsigned char *bytes, size_t count)
{
    enum { BLOCK = 1024 };
    if (element.kind == ELEMENT_UNSIGNED || element.kind == ELEMENT_SIGNED)
        return count;

    for (size_t at = 0; at < count; at += BLOCK) {
        float values[BLOCK];
        size_t length = size_min(BLOCK, count - at);
        elements_read(element, bytes + at * element.size, length, values);
        for (size_t i = 0; i < length; i++)
            if (!isfinite(values[i]))
                return at + i;
    }
    return count;
}

bool shape_bytes(const size_t *shape, size_t rank, size_t size, size_t *out)
{
    *out = size;
    for (size_t i = 0; i < rank; i++)
        if (__builtin_mul_overflow(*out, shape[i], out))
            return false;
    return true;
}
