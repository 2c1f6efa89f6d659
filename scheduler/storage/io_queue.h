/* A queue for each job, in which whatever uses the job's files takes its turn. It is a lock for which nobody
 * blocks: a callback is told when its turn has come, and keeps the turn across any work on an I/O thread.
 * Different jobs wait for each other only when every I/O thread is busy. A job is only a number here, so it
 * need not be live.
 *
 * Only the thread that turns the event loop calls these functions. */
#pragma once

#include "scheduler/storage/io_pool.h"

/* Each kind keeps its own order, and the two take alternate turns. */
enum io_order {
    IO_IN_ORDER,    /* it must follow everything of this kind that was queued before it */
    IO_INTERLEAVED, /* it only must not overlap with other work, so it does not wait for a backlog */
};

/* Zeroed but for `pool`, it is ready. It holds no memory while the pool is idle. */
struct io_queues {
    struct io_pool *pool;
    struct io_queue *buckets[256]; /* a hash table of the queues that are in use */
};

/* Calls `begin` when its turn has come, which may be before this returns. The turn lasts until
 * io_queue_leave, which may call the next `begin` before it returns. */
void io_queue_enter(struct io_queues *queues, uint32_t job, enum io_order order, loop_task *begin,
                    void *context);
void io_queue_leave(struct io_queues *queues, uint32_t job);

/* A turn that consists of one io_pool_run. It ends when `done` returns. */
void io_queue_run(struct io_queues *queues, uint32_t job, enum io_order order, loop_task *work,
                  loop_task *done, void *context);

bool io_queue_is_busy(struct io_queues *queues, uint32_t job);
