/* Which samples of a batch one worker gets, and in which passes. It depends only on the batching and the
 * batch's index, so every worker knows what every other has.
 *
 * A batch is cut into pieces, and piece p goes to rank p modulo the world size. By file, the pieces are the
 * lanes' next samples. In exact mode they are the micro-batches. Otherwise each worker has one. */
#pragma once

#include "worker/data/batching.h"

/* The samples of one pass. */
struct micro_batch {
    size_t lane;
    struct range positions; /* in the lane's order */
    float weight;           /* of each sample's loss */
    size_t score;           /* which of the batch's scores it adds to */
};

/* A zeroed one is empty, and each assignment_make reuses its memory. */
struct assignment {
    const struct dataset *data;
    size_t index; /* of the batch */
    struct micro_batch *micro_batches;
    size_t count, capacity;
    size_t samples;        /* this worker's */
    size_t most_passes;    /* that any worker has */
    size_t exhausted_lane; /* the first that has run out, or SIZE_MAX */
};

/* `data` is the job's training or validation data. Past its last batch, the assignment is empty. */
void assignment_make(struct assignment *assignment, const struct batching *batching,
                     const struct dataset *data, size_t index, size_t rank);

void assignment_free(struct assignment *assignment);
