/* What a run of `troupe plugin test` has left in its results, and how two runs differ. */
#pragma once

#include "base/string_list.h"
#include "base/text.h"

#include <stdint.h>

#define OUTCOME_MODEL "the trained model" /* the title of its observation */

/* One thing that can differ: a series of values by step, or some bytes. */
struct observation {
    char *title; /* as "the metric x" */
    enum observation_kind { OBSERVED_SERIES, OBSERVED_FILE, OBSERVED_BYTES, OBSERVED_DIGEST } kind;
    struct point {
        int64_t step;
        double value;
    } * points;
    size_t point_count;
    struct text bytes;
};

/* A zeroed one is empty. */
struct outcome {
    struct observation *items;
    size_t count;
    int64_t last_step;
    struct text sizes;   /* of its groups in turn, as "3, 2, 3" */
    struct strings pids; /* of all their workers */
    size_t lost_workers;
};

/* The callback is the job's first. Whatever it returns, the caller calls outcome_free. */
enum status outcome_read(const char *results, struct outcome *out, struct error *err);
void outcome_free(struct outcome *outcome);

struct comparison {
    const struct outcome *expected, *found;
    int64_t resumed_step; /* from which `found` went on, or -1 */
};

/* Adds the title of each thing that differs to `titles`, unless it is there. `lines`, unless it is NULL, gets
 * a sentence about each of those. */
void outcomes_compare(struct comparison comparison, struct strings *titles, struct strings *lines);
