/* cmocka, and what several unit tests share. */
#pragma once

#include "base/memory.h"
#include "base/text.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#define TEST(name) static void name(void **state __attribute__((unused)))

#define assert_contains(text, part) unit_assert_contains(text, part, __FILE__, __LINE__)
void unit_assert_contains(const char *text, const char *part, const char *file, int line);

/* A seeded stream of numbers: start it as {seed}. */
struct rng {
    uint64_t seed, draws;
};

size_t rng_below(struct rng *rng, size_t limit);
float rng_float(struct rng *rng); /* in [-1, 1) */

/* Feeds `holds` damaged copies of `sample`, each in memory of its exact size, and checks that some are
 * accepted and some refused. `words`, NULL last, are spliced in now and then. */
void unit_mutate(const struct text *sample, const char *const *words, size_t trials,
                 bool (*holds)(const unsigned char *bytes, size_t size));
