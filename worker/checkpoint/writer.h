/* Stores one worker's files of a checkpoint on a thread of its own, then tells the scheduler, which alone
 * makes the checkpoint exist. Training thread only. */
#pragma once

#include "worker/actor/actor.h"

#include <pthread.h>

/* Zeroed but for `actor`, it is idle. */
struct writer {
    struct actor *actor;
    pthread_t thread;
    bool is_busy;
    _Atomic uint64_t written; /* bytes, ever; for any thread to see that it makes progress */

    /* For the caller to fill, while it is idle. Small texts keep their memory for the next checkpoint.
     */
    CheckpointPart part; /* the step, the generation and the count of parts */
    size_t rank;
    const Members *roster;
    struct text shard, state; /* `state` is empty on all ranks but one */
};

/* Whether this node has the job's own folder of checkpoints. Otherwise they go by way of the scheduler. */
bool roster_shares_folder(const Members *roster);

void writer_start(struct writer *writer);
void writer_wait(struct writer *writer);
void writer_free(struct writer *writer);
