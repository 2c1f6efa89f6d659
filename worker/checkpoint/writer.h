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

    /* For the caller to fill, while it is idle. Small texts keep their memory for the next checkpoint.
     */
    CheckpointPart part; /* the step, the generation and the count of parts */
    size_t rank;
    const char *folder;       /* of checkpoints; if empty, the files go to the scheduler */
    struct text shard, state; /* `state` is empty on all ranks but one */
};

void writer_start(struct writer *writer);
void writer_wait(struct writer *writer);
void writer_free(struct writer *writer);
