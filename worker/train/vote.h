/* The vote: one small all-reduce that every decision goes through, so that no worker decides anything
 * alone. Each casts a ballot, and all get the same sums. */
#pragma once

#include "worker/collective/collective.h"

/* Only doubles, since it travels as an array of them. */
struct ballot {
    /* Kernels add to these on the device, between votes. */
    struct score score;
    double squared_norm;

    /* The host sets these. */
    double samples;
    double stops;   /* workers that ask to stop */
    double metrics; /* logged, and not yet published */
    double users[]; /* by tensor: workers that wrote its gradient */
};

struct vote {
    struct device *device;
    struct collective *group;
    size_t bytes;
    struct ballot *on_device;
    struct ballot *cast;  /* ours, to be filled; cleared by each vote */
    struct ballot *tally; /* the latest result */
};

enum status vote_open(struct vote *vote, struct device *device, struct collective *group, size_t tensors,
                      struct error *err);

/* Accepts a zeroed one. */
void vote_close(struct vote *vote);

/* The one place in a step where the host waits for the device. */
enum status vote_hold(struct vote *vote, struct error *err);
