/* A job's events, boiled down to a size that does not grow with its steps. */
#pragma once

#include "base/string_list.h"
#include "base/string_map.h"
#include "scheduler/dashboard/series.h"

/* A zeroed one is empty. */
struct curve {
    size_t offset; /* in events.jsonl */
    int64_t step;  /* the latest, or 0 */
    double time;   /* of that step */

    /* First those that troupe records, by their fields' names. Then those of `metric` events, in the order of
     * their first values and named "metric:NAME", since a job may log a `loss` of its own. */
    struct series **series;
    size_t series_count;
    struct string_map logged; /* borrows the latter, by their names as the events spell them */
    bool has_left_out;        /* a metric, because of a limit */

    struct strings marks, profiles; /* whole events */
};

/* Reads on for a fraction of a second. Returns whether that reached the end. */
bool curve_read(struct curve *curve, const char *folder);

/* Reads only the latest few hundred steps into an empty one. */
void curve_read_end(struct curve *curve, const char *folder);

/* The rest need one that has been read. */

/* That of the latest step. */
double curve_loss(const struct curve *curve);

/* Samples a second over its latest steps: NaN before it can be known, and 0 once they have stopped. */
double curve_rate(const struct curve *curve);

/* Appends members to an object that has some: the names of all series, and the points of those `wanted`. */
void curve_write_json(const struct curve *curve, const struct strings *wanted, struct text *out);

/* Leaves it empty. */
void curve_free(struct curve *curve);
