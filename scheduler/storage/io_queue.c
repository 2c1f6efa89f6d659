#include "scheduler/storage/io_queue.h"

#include "base/memory.h"

#include <stdlib.h>

struct waiter {
    struct waiter *next;
    loop_task *begin;
    void *context;
};

/* It exists only while someone has the turn. */
struct io_queue {
    struct io_queue *next; /* in its bucket */
    uint32_t job;
    struct {
        struct waiter *first, *last;
    } waiters[2];         /* by enum io_order */
    enum io_order latest; /* the kind that had the latest turn */
    bool is_taken, is_granting;
};

/* Where the job's queue is, or would be added. */
static struct io_queue **find(struct io_queues *queues, uint32_t job)
{
    struct io_queue **link = &queues->buckets[job % COUNT_OF(queues->buckets)];
    while (*link && (*link)->job != job)
        link = &(*link)->next;
    return link;
}

/* NULL if nobody waits. */
static struct waiter *take_next(struct io_queue *queue)
{
    enum io_order other = queue->latest == IO_IN_ORDER ? IO_INTERLEAVED : IO_IN_ORDER;
    if (queue->waiters[other].first)
        queue->latest = other;

    struct waiter *waiter = queue->waiters[queue->latest].first;
    if (waiter)
        queue->waiters[queue->latest].first = waiter->next;
    return waiter;
}

/* A turn may end within its `begin`. The loop then goes on to the next, where recursion could run deep. */
static void grant_turns(struct io_queues *queues, struct io_queue *queue)
{
    if (queue->is_granting)
        return;

    queue->is_granting = true;
    for (struct waiter *waiter; !queue->is_taken && (waiter = take_next(queue)); free(waiter)) {
        queue->is_taken = true;
        waiter->begin(waiter->context);
    }
    queue->is_granting = false;

    if (!queue->is_taken) {
        *find(queues, queue->job) = queue->next;
        free(queue);
    }
}

void io_queue_enter(struct io_queues *queues, uint32_t job, enum io_order order, loop_task *begin,
                    void *context)
{
    struct io_queue **link = find(queues, job);
    if (!*link)
        *link = memory_new(1, sizeof **link);
    struct io_queue *queue = *link;
    queue->job = job;

    struct waiter *waiter = memory_new(1, sizeof *waiter);
    *waiter = (struct waiter){NULL, begin, context};
    *(queue->waiters[order].first ? &queue->waiters[order].last->next : &queue->waiters[order].first) =
        waiter;
    queue->waiters[order].last = waiter;
    grant_turns(queues, queue);
}

void io_queue_leave(struct io_queues *queues, uint32_t job)
{
    struct io_queue *queue = *find(queues, job);
    queue->is_taken = false;
    grant_turns(queues, queue);
}

bool io_queue_is_busy(struct io_queues *queues, uint32_t job)
{
    return *find(queues, job) != NULL;
}

struct run {
    struct io_queues *queues;
    uint32_t job;
    loop_task *work, *done;
    void *context;
};

static void run_work(void *context)
{
    const struct run *run = context;
    run->work(run->context);
}

static void run_end(void *context)
{
    struct run *run = context;
    run->done(run->context);
    io_queue_leave(run->queues, run->job);
    free(run);
}

static void run_begin(void *context)
{
    struct run *run = context;
    io_pool_run(run->queues->pool, run_work, run_end, run);
}

void io_queue_run(struct io_queues *queues, uint32_t job, enum io_order order, loop_task *work,
                  loop_task *done, void *context)
{
    struct run *run = memory_new(1, sizeof *run);
    *run = (struct run){queues, job, work, done, context};
    io_queue_enter(queues, job, order, run_begin, run);
}
