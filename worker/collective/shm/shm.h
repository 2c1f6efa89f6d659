/* The steps of the shared-memory back end, from which hierarchy.c makes its operations too. A rank only ever
 * writes its own buffer, and reads its peers' in place, between two barriers. */
#pragma once

#include "base/numbers.h"
#include "worker/collective/shm/control_block.h"
#include "worker/device/cpu/kernels.h"

/* The state of shm_backend. */
struct shm {
    struct control_block control;
    const struct kernel_set *kernels;
    int first_rank;  /* what errors call its rank 0, if it is part of a larger group */
    unsigned parity; /* which of the two descriptors is in use */
    struct shared_address scratch;
    size_t scratch_size;
    char **buffers;       /* every rank's, in the operation under way */
    const void **sources; /* of one sum */
};

/* Waits for all ranks to begin that operation, and fills `buffers`. One that peers cannot map is copied to a
 * scratch segment, and then shm_copy_back must follow. `items` is its length, here and below. */
enum status shm_begin(struct shm *shm, const struct operation *operation, size_t items, struct error *err);
void shm_copy_back(const struct shm *shm, const struct operation *operation, size_t items);

/* Each works on this rank's buffer. Every rank has an even part of it. */
void shm_sum_own_part(struct shm *shm, const struct operation *operation, size_t items);
void shm_fetch_other_parts(struct shm *shm, enum item_type type, size_t items);
void shm_fetch(struct shm *shm, int peer, enum item_type type, struct range items);
