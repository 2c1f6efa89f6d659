#include "worker/collective/operation_queue.h"

#include "base/memory.h"

#include <stdlib.h>

enum { FIRST_CAPACITY = 16 };

/* With the lock held. Keeps the first failure. */
static void note(struct operation_queue *queue, enum status status, const struct error *err)
{
    if (status != STATUS_OK && queue->status == STATUS_OK) {
        queue->status = status;
        queue->failure = *err;
    }
}

enum status operation_queue_note(struct operation_queue *queue, enum status status, struct error *err)
{
    pthread_mutex_lock(&queue->lock);
    note(queue, status, err);
    status = queue->status;
    if (status != STATUS_OK)
        *err = queue->failure;
    pthread_mutex_unlock(&queue->lock);
    return status;
}

/* With the lock held, which it releases while the operation runs. */
static void run_next(struct operation_queue *queue)
{
    struct operation operation = queue->ring[queue->done % queue->capacity];
    struct error err;
    queue->is_running = true;
    pthread_mutex_unlock(&queue->lock);

    enum status status = queue->run(queue->context, &operation, &err);

    pthread_mutex_lock(&queue->lock);
    queue->is_running = false;
    queue->done++;
    note(queue, status, &err);
    pthread_cond_signal(&queue->finished);
}

static bool can_run(const struct operation_queue *queue)
{
    return queue->status == STATUS_OK && !queue->is_running && queue->done < queue->issued;
}

static void *run_in_background(void *context)
{
    struct operation_queue *queue = context;
    pthread_mutex_lock(&queue->lock);
    while (!queue->is_closing) {
        if (can_run(queue))
            run_next(queue);
        else
            pthread_cond_wait(&queue->queued, &queue->lock);
    }
    pthread_mutex_unlock(&queue->lock);
    return NULL;
}

/* With the lock held. */
static uint64_t enqueue(struct operation_queue *queue, const struct operation *operation)
{
    if (queue->issued - queue->done == queue->capacity) {
        size_t capacity = 2 * queue->capacity;
        struct operation *ring = memory_new(capacity, sizeof *ring);
        for (uint64_t i = queue->done; i < queue->issued; i++)
            ring[i % capacity] = queue->ring[i % queue->capacity];
        free(queue->ring);
        queue->ring = ring;
        queue->capacity = capacity;
    }
    queue->ring[queue->issued % queue->capacity] = *operation;
    return ++queue->issued;
}

/* With the lock held. */
static enum status await(struct operation_queue *queue, uint64_t ticket, struct error *err)
{
    while (queue->status == STATUS_OK ? queue->done < ticket : queue->is_running) {
        if (can_run(queue))
            run_next(queue);
        else
            pthread_cond_wait(&queue->finished, &queue->lock);
    }

    if (can_run(queue))
        pthread_cond_signal(&queue->queued);
    if (queue->status != STATUS_OK)
        *err = queue->failure;
    return queue->status;
}

uint64_t operation_queue_add(struct operation_queue *queue, const struct operation *operations, size_t count)
{
    pthread_mutex_lock(&queue->lock);
    for (size_t i = 0; i < count; i++)
        enqueue(queue, &operations[i]);
    uint64_t ticket = queue->issued;
    pthread_cond_signal(&queue->queued);
    pthread_mutex_unlock(&queue->lock);
    return ticket;
}

enum status operation_queue_wait(struct operation_queue *queue, uint64_t ticket, struct error *err)
{
    pthread_mutex_lock(&queue->lock);
    enum status status = await(queue, ticket, err);
    pthread_mutex_unlock(&queue->lock);
    return status;
}

enum status operation_queue_run(struct operation_queue *queue, const struct operation *operation,
                                struct error *err)
{
    pthread_mutex_lock(&queue->lock);
    enum status status = await(queue, enqueue(queue, operation), err);
    pthread_mutex_unlock(&queue->lock);
    return status;
}

void operation_queue_open(struct operation_queue *queue, bool wants_thread)
{
    queue->capacity = FIRST_CAPACITY;
    queue->ring = memory_new(queue->capacity, sizeof *queue->ring);
    pthread_mutex_init(&queue->lock, NULL);
    pthread_cond_init(&queue->queued, NULL);
    pthread_cond_init(&queue->finished, NULL);
    queue->has_background_thread =
        wants_thread && pthread_create(&queue->background_thread, NULL, run_in_background, queue) == 0;
}

bool operation_queue_stop(struct operation_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    bool is_running = queue->is_running;
    queue->is_closing = true;
    pthread_cond_signal(&queue->queued);
    pthread_mutex_unlock(&queue->lock);
    return is_running;
}

void operation_queue_close(struct operation_queue *queue)
{
    if (queue->has_background_thread)
        pthread_join(queue->background_thread, NULL);
    pthread_cond_destroy(&queue->finished);
    pthread_cond_destroy(&queue->queued);
    pthread_mutex_destroy(&queue->lock);
    free(queue->ring);
}
