/* The vote: one small all-reduce that decides a step, so that no worker decides it alone.
 * Each casts a ballot, and all get the same sums. */
#pragma once

#include "worker/collective/collective.h"
#include "worker/train/plan.h"

/* The host's part. Only doubles, since it travels as an array of them. */
struct ballot {
    double samples;
    double rates;              /* that callbacks have set, and that are not agreed yet */
    double pauses, interrupts; /* workers that have been asked to */
    double users[];            /* by tensor: workers that wrote its gradient */
};

/* A zeroed one is closed. */
struct vote {
    struct pool pool;
    struct collective *group;
    size_t ballot_length, bins, score_count; /* what follows one another in the doubles that travel */
    double *on_device;

    /* Kernels add to these, in device memory, between votes. */
    double *squares;
    struct score *scores;

    struct ballot *cast; /* ours, to be filled; cleared by each vote */

    /* The latest result. */
    struct ballot *tally;
    struct score score;
    double squared_norm;
};

enum status vote_open(struct vote *vote, const struct plan *plan, struct device *device,
                      struct collective *group, struct error *err);
void vote_close(struct vote *vote);

/* The one place in a step where the host waits for the device. */
enum status vote_hold(struct vote *vote, struct error *err);
