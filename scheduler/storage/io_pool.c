#include "scheduler/storage/io_pool.h"

#include "base/memory.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* Threads are started as they are needed, so that this many slow writes can be under way before any waits. */
enum { MAX_THREADS = 16 };

struct task {
    struct task *next;
    loop_task *work, *done;
    void *context;
    uint64_t serial;
};

struct task_list {
    struct task *first, *last;
};

struct io_pool {
    /* The loop's. */
    struct loop *loop;
    struct watch *watch;
    pthread_t threads[MAX_THREADS];
    size_t thread_count;
    size_t unfinished; /* tasks whose `done` has not been called */
    uint64_t next_serial, flushed_serial;
    size_t unflushed; /* unfinished tasks with a serial below flushed_serial */

    int wakeup; /* an eventfd, which is readable once `worked` has any */

    pthread_mutex_t lock; /* over the rest */
    pthread_cond_t has_work;
    struct task_list waiting, worked;
    bool is_closing;
};

static void push(struct task_list *list, struct task *task)
{
    task->next = NULL;
    *(list->first ? &list->last->next : &list->first) = task;
    list->last = task;
}

static void *run_thread(void *context)
{
    struct io_pool *pool = context;
    pthread_mutex_lock(&pool->lock);
    while (!pool->is_closing) {
        struct task *task = pool->waiting.first;
        if (!task) {
            pthread_cond_wait(&pool->has_work, &pool->lock);
            continue;
        }

        pool->waiting.first = task->next;
        pthread_mutex_unlock(&pool->lock);
        task->work(task->context);
        pthread_mutex_lock(&pool->lock);

        push(&pool->worked, task);
        eventfd_write(pool->wakeup, 1);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

static void finish_worked(void *context)
{
    struct io_pool *pool = context;
    eventfd_read(pool->wakeup, &(eventfd_t){0});
    pthread_mutex_lock(&pool->lock);
    struct task *task = pool->worked.first;
    pool->worked.first = NULL;
    pthread_mutex_unlock(&pool->lock);

    for (struct task *next; task; task = next) {
        next = task->next;
        pool->unfinished--;
        pool->unflushed -= task->serial < pool->flushed_serial;
        task->done(task->context);
        free(task);
    }
}

static bool add_thread(struct io_pool *pool)
{
    errno = pthread_create(&pool->threads[pool->thread_count], NULL, run_thread, pool);
    pool->thread_count += errno == 0;
    return errno == 0;
}

void io_pool_run(struct io_pool *pool, loop_task *work, loop_task *done, void *context)
{
    struct task *task = memory_new(1, sizeof *task);
    *task = (struct task){NULL, work, done, context, pool->next_serial++};
    if (++pool->unfinished > pool->thread_count && pool->thread_count < MAX_THREADS)
        add_thread(pool); /* if that fails, the task waits for one of the others */

    pthread_mutex_lock(&pool->lock);
    push(&pool->waiting, task);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_signal(&pool->has_work);
}

enum status io_pool_create(struct loop *loop, struct io_pool **out, struct error *err)
{
    struct io_pool *pool = memory_new(1, sizeof *pool);
    pool->loop = loop;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->has_work, NULL);
    pool->wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    enum status status = pool->wakeup >= 0 && add_thread(pool)
                             ? watch_start(loop, pool->wakeup, finish_worked, pool, &pool->watch, err)
                             : error_set_errno(err, STATUS_FAILED, "start the I/O thread");
    if (status == STATUS_OK)
        *out = pool;
    else
        io_pool_destroy(pool);
    return status;
}

static bool is_flushed(void *context)
{
    return ((const struct io_pool *)context)->unflushed == 0;
}

void io_pool_flush(struct io_pool *pool)
{
    pool->flushed_serial = pool->next_serial;
    pool->unflushed = pool->unfinished;
    loop_await(pool->loop, is_flushed, pool, LOOP_FOR_EVER);
}

static bool is_idle(void *context)
{
    return ((const struct io_pool *)context)->unfinished == 0;
}

void io_pool_destroy(struct io_pool *pool)
{
    if (!pool)
        return;

    loop_await(pool->loop, is_idle, pool, LOOP_FOR_EVER);
    pthread_mutex_lock(&pool->lock);
    pool->is_closing = true;
    pthread_cond_broadcast(&pool->has_work);
    pthread_mutex_unlock(&pool->lock);
    for (size_t i = 0; i < pool->thread_count; i++)
        pthread_join(pool->threads[i], NULL);

    watch_stop(pool->watch);
    if (pool->wakeup >= 0)
        close(pool->wakeup);
    pthread_cond_destroy(&pool->has_work);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
