/* The I/O threads. They do the file work that may take long, so that the thread which turns the event loop
 * never waits for it. Only that thread calls these functions. */
#pragma once

#include "rpc/transport/loop.h"

struct io_pool;

/* On success the caller owns *out. */
enum status io_pool_create(struct loop *loop, struct io_pool **out, struct error *err);

/* Turns the loop until the tasks that there are now are done. Later ones may not be. */
void io_pool_flush(struct io_pool *pool);

/* Turns the loop until all work is done, including any that this leads to. Accepts NULL. */
void io_pool_destroy(struct io_pool *pool);

/* Calls `work` on an I/O thread, and then `done` from the loop. Until then, nothing else may touch what
 * `work` changes, or change what it reads. Tasks run side by side; io_queue.h puts those of one job in order.
 */
void io_pool_run(struct io_pool *pool, loop_task *work, loop_task *done, void *context);
