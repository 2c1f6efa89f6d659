/* One metric's values by step, reduced to a number of points that does not grow with the steps. */
#pragma once

#include "base/text.h"

#include <stdint.h>

/* Consecutive steps. Their mean is sum / weight, which is NaN if none had a finite value. */
struct span {
    int64_t first, last;
    double sum, weight;
    double least, most;
};

struct series {
    char *name;
    size_t max_spans;
    double latest;

    struct span *spans;
    size_t count;
    int doublings; /* of the steps in a span */
};

/* Takes `name`. */
struct series *series_create(char *name, size_t max_spans);

/* `value` is NaN for one that was not finite. */
void series_add(struct series *series, int64_t step, double value);

/* For a rate, whose mean over several steps is their whole amount over their whole time. */
void series_add_rate(struct series *series, int64_t step, double amount, double seconds);

/* Forgets what came after `step`. A span that reaches past it cannot be split, and keeps its mean. */
void series_roll_back(struct series *series, int64_t step);

/* The latest `count` spans as one. The series must not be empty. */
struct span series_tail(const struct series *series, size_t count);

/* Appends an object. Each of its points is [last step, mean, least, most]. */
void series_write_json(const struct series *series, struct text *out);

void series_destroy(struct series *series);
