/* The queue in front of a back end on the host, and its group's first failure. Operations leave it in order,
 * run by whichever thread is free: the one that waits, or a background thread. */
#pragma once

#include "worker/collective/collective.h"

#include <pthread.h>

struct operation_queue {
    enum status (*run)(void *context, const struct operation *operation, struct error *err);
    void *context;
    pthread_t background_thread;
    bool has_background_thread;

    pthread_mutex_t lock; /* guards the fields below */
    pthread_cond_t queued, finished;
    struct operation *ring; /* ticket t lies at (t - 1) % capacity */
    size_t capacity;
    uint64_t issued, done;
    bool is_running, is_closing;
    enum status status;
    struct error failure;
};

/* It is zeroed but for `run` and `context`. If the thread does not start, nothing overlaps, but everything
 * works. */
void operation_queue_open(struct operation_queue *queue, bool wants_thread);

/* Starts no more operations. Returns whether one is still running, which the caller then aborts. */
bool operation_queue_stop(struct operation_queue *queue);
void operation_queue_close(struct operation_queue *queue);

/* Returns the last one's ticket. */
uint64_t operation_queue_add(struct operation_queue *queue, const struct operation *operations, size_t count);

/* After a failure these still wait for the operation that runs, so that no buffer is in use once they return.
 * The second adds one and waits for it, without waking the background thread. */
enum status operation_queue_wait(struct operation_queue *queue, uint64_t ticket, struct error *err);
enum status operation_queue_run(struct operation_queue *queue, const struct operation *operation,
                                struct error *err);

/* From any thread. Keeps `status` and *err if that is the first failure. Returns the first, with its error.
 */
enum status operation_queue_note(struct operation_queue *queue, enum status status, struct error *err);
