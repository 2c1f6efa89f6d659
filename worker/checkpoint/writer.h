/* Stores one worker's files of a checkpoint on a thread of its own, then tells the scheduler, which alone
 * makes the checkpoint exist. While the scheduler is away, they go to the node's outbox.
 * Training thread only. */
#pragma once

#include "worker/actor/actor.h"
#include "worker/checkpoint/shard_image.h"
#include "worker/checkpoint/state_files.h"

#include <pthread.h>

/* Zeroed but for the first two, it is idle. */
struct writer {
    struct actor *actor;
    size_t keep; /* the job's checkpoint.keep */
    pthread_t thread;
    bool is_busy;
    _Atomic uint64_t written; /* bytes, ever; for any thread to see that it makes progress */

    /* For the caller to fill, while it is idle. */
    const Members *members;
    struct shard_image shard;
    struct text state;        /* empty on all ranks but one */
    struct state_files files; /* and so are these */

    CheckpointPart part; /* the format, the step, the generation and the count of parts */
    size_t rank;
};

/* Whether this node has the job's own folder of checkpoints. Otherwise they go by way of the scheduler. */
bool members_share_folder(const Members *members);

/* Waits, and empties the state. */
void writer_clear(struct writer *writer);

void writer_start(struct writer *writer, CheckpointFormat format, int64_t step,
                  const struct process_group *group);
void writer_wait(struct writer *writer);

/* Until the node has returned this worker's parts, or the scheduler is away again. */
void writer_await_outbox(struct writer *writer);

void writer_free(struct writer *writer);
