/* A fixed pool of threads that all run one task. The caller is thread 0. */
#pragma once

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

struct thread_pool;

typedef void thread_pool_task(void *context, size_t thread, size_t threads);

/* The threads inherit the caller's floating-point mode. On success the caller owns *out. */
enum status thread_pool_create(size_t size, int64_t spin_nanoseconds, struct thread_pool **out,
                               struct error *err);

/* Accepts NULL. */
void thread_pool_destroy(struct thread_pool *pool);

/* Returns when all the threads are done. With less than two `grain`s of work the caller does it alone, since
 * waking the others would cost more. */
void thread_pool_run(struct thread_pool *pool, size_t work, size_t grain, thread_pool_task *task,
                     void *context);
