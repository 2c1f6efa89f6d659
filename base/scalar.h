/* Reads the single values that people type. An error says what was expected and what was found. */
#pragma once

#include "base/error.h"
#include "base/text.h"

#include <stdbool.h>
#include <stdint.h>

/* An infinite `most` is no limit. */
struct bounds {
    double least, most;
    bool above;      /* `least` itself is excluded */
    bool below;      /* `most` itself is excluded */
    bool needs_unit; /* of a time */
};

/* Takes 1000, 1_000 and 1e3. */
bool scalar_integer(const char *text, int64_t least, int64_t most, int64_t *out, struct error *err);

/* Decimal and finite. */
bool scalar_number(const char *text, struct bounds bounds, double *out, struct error *err);

/* true, yes, on and their opposites, in any letter case. */
bool scalar_boolean(const char *text, bool *out, struct error *err);

/* A number with ms, s, m, h or d; a bare one is seconds, if `bounds` allow one. Both it and `bounds` are in
 * milliseconds. */
bool scalar_duration(const char *text, struct bounds bounds, int64_t *out, struct error *err);

/* A number with K, M, G or T, which may go on with i, B or iB, and always counts in 1,024s. A bare one is
 * bytes. It is at least 1 MiB, so that a forgotten unit is noticed. */
bool scalar_bytes(const char *text, int64_t *out, struct error *err);
#define SCALAR_BYTES "a size from 1M to 64T, such as 512M or 16G"

/* The index in `choices`, which ends with NULL. Letter case does not matter. */
bool scalar_choice(const char *text, const char *const *choices, int *out, struct error *err);

/* What the functions above expect, as in "a whole number from 1 to 8". */
struct short_string describe_integer_range(int64_t least, int64_t most);
struct short_string describe_number_range(struct bounds bounds);
