/* The ballot of a training step, or of validation. Kernels add to it where it lies, so its vote is the one
 * place in a step where the host waits for the device. Training thread only. */
#pragma once

#include "worker/elastic/engine.h"

/* The host's part. Only doubles, since it travels as an array of them. */
struct step_counts {
    struct stop_votes stops;
    double samples;
    double rates;   /* that callbacks have set, and that are not synced yet */
    double users[]; /* by tensor: workers that wrote its gradient */
};

/* A zeroed one is closed. */
struct step_vote {
    struct device_arena arena;
    struct ballot ballot; /* the counts, the squares and the scores, one after another */
    size_t bins, score_count;

    /* To be filled between votes, which clear them. The last two are device memory. */
    struct step_counts *ours;
    double *squares;
    struct score *scores;

    /* The latest tally. */
    const struct step_counts *counts;
    struct score score;
    double squared_norm;
};

enum status step_vote_open(struct step_vote *vote, const struct sharding *sharding, size_t score_count,
                           struct device *device, struct error *err);
void step_vote_close(struct step_vote *vote);

/* As elastic_vote, after an attempt that has succeeded. */
enum status step_vote_hold(struct step_vote *vote, struct elastic *engine, struct error *err);
