#include "worker/device/cpu/thread_pool.h"

#include "base/event_count.h"
#include "base/memory.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct pool_thread {
    struct thread_pool *pool;
    size_t thread;
    pthread_t id;
};

struct thread_pool {
    struct event_count start, finish;
    atomic_size_t working;
    thread_pool_task *task; /* NULL tells the threads to exit */
    void *context;
    size_t size, started; /* both count the caller */
    int64_t spin;
    struct pool_thread threads[];
};

static void *run_thread(void *context)
{
    struct pool_thread *pool_thread = context;
    struct thread_pool *pool = pool_thread->pool;
    for (unsigned seen = 0;; seen++) {
        event_count_wait(&pool->start, seen, pool->spin);
        if (!pool->task)
            return NULL;

        pool->task(pool->context, pool_thread->thread, pool->size);
        if (atomic_fetch_sub(&pool->working, 1) == 1)
            event_count_notify(&pool->finish);
    }
}

static size_t thread_pool_bytes(size_t size)
{
    return sizeof(struct thread_pool) + size * sizeof(struct pool_thread);
}

enum status thread_pool_create(size_t size, int64_t spin_nanoseconds, struct thread_pool **out,
                               struct error *err)
{
    void *pages; /* which are aligned, as event counts need */
    enum status status = pages_map(thread_pool_bytes(size), &pages, err);
    if (status != STATUS_OK)
        return status;

    struct thread_pool *pool = pages;
    pool->size = size;
    pool->spin = spin_nanoseconds;
    for (pool->started = 1; pool->started < size; pool->started++) {
        struct pool_thread *pool_thread = &pool->threads[pool->started];
        *pool_thread = (struct pool_thread){.pool = pool, .thread = pool->started};
        int failure = pthread_create(&pool_thread->id, NULL, run_thread, pool_thread);
        if (failure) {
            thread_pool_destroy(pool);
            return error_set(err, STATUS_FAILED, "start %zu threads (resources.cpus): %s", size,
                             strerror(failure));
        }
    }

    *out = pool;
    return STATUS_OK;
}

void thread_pool_destroy(struct thread_pool *pool)
{
    if (!pool)
        return;

    pool->task = NULL;
    event_count_notify(&pool->start);
    for (size_t i = 1; i < pool->started; i++)
        pthread_join(pool->threads[i].id, NULL);
    pages_unmap(pool, thread_pool_bytes(pool->size));
}

void thread_pool_run(struct thread_pool *pool, size_t work, size_t grain, thread_pool_task *task,
                     void *context)
{
    if (pool->size == 1 || work < 2 * grain) {
        task(context, 0, 1);
        return;
    }

    unsigned seen = event_count_read(&pool->finish);
    pool->task = task;
    pool->context = context;
    atomic_store(&pool->working, pool->size - 1);
    event_count_notify(&pool->start);

    task(context, 0, pool->size);
    event_count_wait(&pool->finish, seen, pool->spin);
}
