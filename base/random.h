/* Random numbers without state: each is a function of a key and a position, so any worker can
 * compute any of them. Changing these functions changes every seeded result. */
#pragma once

#include <stdint.h>

/* Keeps the uses of one seed apart. */
enum random_purpose { RANDOM_WEIGHTS = 1, RANDOM_SHUFFLE, RANDOM_SAMPLING };

uint64_t random_key(uint64_t seed, enum random_purpose purpose, uint64_t instance);
uint64_t random_shuffle_key(uint64_t seed, uint64_t lane, uint64_t epoch);
uint64_t random_bits(uint64_t key, uint64_t position);
double random_uniform(uint64_t key, uint64_t position); /* in [0, 1) */
double random_normal(uint64_t key, uint64_t position);

/* Element `position` of a permutation of 0 to count - 1. */
uint64_t random_permute(uint64_t key, uint64_t position, uint64_t count);
