/* Which samples of a batch one worker gets, and in which passes. It depends only on the plan and the batch's
 * index, so every worker knows what every other has.
 *
 * A batch is cut into pieces, and piece p goes to rank p modulo the world size. By file, the pieces are the
 * lanes' next samples. In exact mode they are the micro-batches. Otherwise each worker has one. */
#pragma once

#include "worker/train/plan.h"

/* One pass. */
struct stint {
    size_t lane;
    struct range positions; /* in the lane's order */
    float weight;           /* of each sample's loss */
    size_t score;           /* which of the vote's it adds to */
};

/* A zeroed one is empty, and each deal_batch reuses its memory. */
struct deal {
    const struct dataset *data;
    size_t index; /* of the batch */
    struct stint *stints;
    size_t count, capacity;
    size_t samples;     /* this worker's */
    size_t most_stints; /* that any worker has */
    size_t dry_lane;    /* the first that has run out, or SIZE_MAX */
};

/* `data` is the workload's `train` or `val`. Past the last batch, nothing is dealt. */
void deal_batch(struct deal *deal, const struct plan *plan, const struct dataset *data, size_t index,
                size_t rank);

/* How many scores a batch adds to. In exact mode each micro-batch has its own. */
size_t deal_scores(const struct plan *plan);

void deal_free(struct deal *deal);
