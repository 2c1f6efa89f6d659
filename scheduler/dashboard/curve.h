/* A job's events, boiled down to a size that does not grow with its steps. */
#pragma once

#include "base/string_list.h"
#include "base/text.h"

#include <stdint.h>

/* Consecutive steps. */
struct span {
    int64_t first, last;
    double loss, least, most, losses; /* the sum, the extremes and the count of those that are finite */
    double samples, seconds;
};

/* A zeroed one is empty. */
struct curve {
    size_t offset; /* in events.jsonl */
    double time, latest_loss;

    struct span *spans;
    size_t count;
    int doublings; /* of the steps in a span */

    /* Whole events. */
    struct strings marks, validations, profiles;
    size_t validations_seen;
    int thinnings; /* of those */
};

/* Reads on for a fraction of a second. Returns whether that reached the end. */
bool curve_read(struct curve *curve, const char *folder);

/* Reads only the latest few hundred steps into an empty one. */
void curve_read_end(struct curve *curve, const char *folder);

/* Samples a second over its latest steps: NaN before it can be known, and 0 once they have stopped. */
double curve_rate(const struct curve *curve);

/* Appends members to an object that has some. */
void curve_write_json(const struct curve *curve, struct text *out);

/* Leaves it empty. */
void curve_free(struct curve *curve);
