#include "base/random.h"

#include <math.h>

enum { FEISTEL_ROUNDS = 12, FEISTEL_MIN_HALF_BITS = 3 };

/* SplitMix64, entered at any position. */
uint64_t random_bits(uint64_t key, uint64_t position)
{
    uint64_t bits = key + (position + 1) * UINT64_C(0x9E3779B97F4A7C15);
    bits = (bits ^ (bits >> 30)) * UINT64_C(0xBF58476D1CE4E5B9);
    bits = (bits ^ (bits >> 27)) * UINT64_C(0x94D049BB133111EB);
    return bits ^ (bits >> 31);
}

uint64_t random_key(uint64_t seed, enum random_purpose purpose, uint64_t instance)
{
    return random_bits(random_bits(seed, purpose), instance);
}

uint64_t random_shuffle_key(uint64_t seed, uint64_t lane, uint64_t epoch)
{
    return random_key(seed, RANDOM_SHUFFLE, lane << 40 | epoch);
}

double random_uniform(uint64_t key, uint64_t position)
{
    return (double)(random_bits(key, position) >> 11) * 0x1p-53;
}

double random_normal(uint64_t key, uint64_t position)
{
    double radius = sqrt(-2 * log(1 - random_uniform(key, 2 * position)));
    return radius * cos(2 * M_PI * random_uniform(key, 2 * position + 1));
}

/* A Feistel network permutes a power of four. Applying it until the result is in range permutes
 * the range. */
uint64_t random_permute(uint64_t key, uint64_t position, uint64_t count)
{
    unsigned half = FEISTEL_MIN_HALF_BITS;
    while (half < 32 && (count - 1) >> (2 * half))
        half++;
    uint64_t mask = (UINT64_C(1) << half) - 1;

    do {
        uint64_t left = position >> half, right = position & mask;
        for (uint64_t round = 0; round < FEISTEL_ROUNDS; round++) {
            uint64_t mixed = left ^ (random_bits(key, right * FEISTEL_ROUNDS + round) & mask);
            left = right;
            right = mixed;
        }
        position = left << half | right;
    } while (position >= count);
    return position;
}
