/* Conversions between float32, its bits, bfloat16 and float16. They have no branches, so loops over them
 * vectorise, and they do not depend on whether the processor flushes denormal numbers. Narrowing rounds to
 * the nearest, with ties to even. */
#pragma once

#include <stdint.h>
#include <string.h>

static inline float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t bits_of_float(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_from_bfloat(uint16_t bits)
{
    return float_from_bits((uint32_t)bits << 16);
}

static inline uint16_t bfloat_from_float(float value)
{
    uint32_t bits = bits_of_float(value), rounded = bits + 0x7FFF + (bits >> 16 & 1);
    return (uint16_t)(((bits & 0x7FFFFFFF) > 0x7F800000 ? bits | 0x400000 : rounded) >> 16);
}

enum { HALF_REBIAS = (127 - 15) << 23 };

static inline float float_from_half(uint16_t stored)
{
    uint32_t size = stored & 0x7FFFU,
             normal = (size << 13) + (size >= 0x7C00 ? 2 * HALF_REBIAS : HALF_REBIAS);
    uint32_t tiny = bits_of_float((float)(int32_t)size * 0x1p-24F);
    return float_from_bits((size < 0x400 ? tiny : normal) | (stored & 0x8000U) << 16);
}

static inline uint16_t half_from_float(float value)
{
    uint32_t bits = bits_of_float(value), size = bits & 0x7FFFFFFF;
    uint32_t normal = (size - HALF_REBIAS + 0xFFF + (size >> 13 & 1)) >> 13;
    uint32_t tiny =
        /* The last bit of 0.5 is worth 2^-24. */
        bits_of_float(float_from_bits(size) + 0.5F) - bits_of_float(0.5F);
    uint32_t huge = size > 0x7F800000 ? 0x7E00 : 0x7C00;
    return (uint16_t)((size >= bits_of_float(65536)     ? huge
                       : size < bits_of_float(0x1p-14F) ? tiny
                                                        : normal) |
                      (bits >> 16 & 0x8000));
}
