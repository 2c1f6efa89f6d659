/* The queue in front of a back end. Operations leave it in order, run by whichever thread is free: the one
 * that waits or, for a back end that overlaps, a background thread. A back end that works on the device has
 * its own queue there, and gets each operation at once. */
#include "worker/collective/collective.h"

#include "base/clock.h"
#include "base/fault.h"
#include "base/memory.h"
#include "worker/collective/backend.h"
#include "worker/collective/bounce_buffer.h"
#include "worker/collective/common/signature.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

struct collective {
    const struct backend *backend;
    void *state;
    struct device_arena arena;
    int rank, world_size;
    pthread_t background_thread;
    bool has_background_thread, is_retired;
    bool is_staged; /* the back end works on the host, and the device is a GPU */
    struct bounce_buffer bounce;
    atomic_bool is_awaited;

    pthread_mutex_t lock; /* guards the fields below */
    pthread_cond_t queued, finished;
    struct operation *queue; /* a ring: ticket t lies at (t - 1) % capacity */
    size_t capacity;
    uint64_t issued, done;
    bool is_running, is_closing;
    enum status status;
    struct error failure;
};

static enum status run_staged(struct collective *group, const struct operation *operation, struct error *err)
{
    struct operation copy;
    enum status status = bounce_buffer_copy_in(&group->bounce, operation, &copy, err);
    if (status == STATUS_OK)
        status = group->backend->run(group->state, &copy, err);
    return status == STATUS_OK ? bounce_buffer_copy_out(&group->bounce, operation, err) : status;
}

static enum status run(struct collective *group, const struct operation *operation, struct error *err)
{
    if (group->world_size == 1)
        return STATUS_OK;
    if (group->is_staged && !operation->is_on_host)
        return run_staged(group, operation, err);
    return group->backend->run(group->state, operation, err);
}

/* With the lock held, which it releases while the operation runs. */
static void run_next(struct collective *group)
{
    struct operation operation = group->queue[group->done % group->capacity];
    struct error err;
    group->is_running = true;
    pthread_mutex_unlock(&group->lock);

    enum status status = run(group, &operation, &err);

    pthread_mutex_lock(&group->lock);
    group->is_running = false;
    group->done++;
    if (status != STATUS_OK && group->status == STATUS_OK) {
        group->status = status;
        group->failure = err;
    }
    pthread_cond_signal(&group->finished);
}

static bool can_run(const struct collective *group)
{
    return group->status == STATUS_OK && !group->is_running && group->done < group->issued;
}

static void *run_in_background(void *context)
{
    struct collective *group = context;
    pthread_mutex_lock(&group->lock);
    while (!group->is_closing) {
        if (can_run(group))
            run_next(group);
        else
            pthread_cond_wait(&group->queued, &group->lock);
    }
    pthread_mutex_unlock(&group->lock);
    return NULL;
}

/* With the lock held. */
static uint64_t enqueue(struct collective *group, const struct operation *operation)
{
    if (group->issued - group->done == group->capacity) {
        size_t capacity = 2 * group->capacity;
        struct operation *queue = memory_new(capacity, sizeof *queue);
        for (uint64_t i = group->done; i < group->issued; i++)
            queue[i % capacity] = group->queue[i % group->capacity];
        free(group->queue);
        group->queue = queue;
        group->capacity = capacity;
    }
    group->queue[group->issued % group->capacity] = *operation;
    return ++group->issued;
}

/* With the lock held. After a failure it still waits for the operation that runs, so that no buffer
 * is in use once it returns. */
static enum status await(struct collective *group, uint64_t ticket, struct error *err)
{
    while (group->status == STATUS_OK ? group->done < ticket : group->is_running) {
        if (can_run(group))
            run_next(group);
        else
            pthread_cond_wait(&group->finished, &group->lock);
    }

    if (can_run(group))
        pthread_cond_signal(&group->queued);
    if (group->status != STATUS_OK)
        *err = group->failure;
    return group->status;
}

uint64_t collective_start(struct collective *group, const struct operation *operation)
{
    pthread_mutex_lock(&group->lock);
    uint64_t ticket = enqueue(group, operation);
    if (group->backend->await && can_run(group))
        run_next(group);
    pthread_cond_signal(&group->queued);
    pthread_mutex_unlock(&group->lock);
    return ticket;
}

static _Atomic int64_t nanoseconds_waited;

int64_t collective_nanoseconds(void)
{
    return nanoseconds_waited;
}

/* With `operation`, waits for that in place of `ticket`, without waking the background thread for it. */
static enum status finish(struct collective *group, const struct operation *operation, uint64_t ticket,
                          struct error *err)
{
    pthread_mutex_lock(&group->lock);
    if (operation)
        ticket = enqueue(group, operation);
    atomic_store_explicit(&group->is_awaited, true, memory_order_relaxed);
    int64_t began = clock_nanoseconds();
    enum status status = await(group, ticket, err);
    nanoseconds_waited += clock_nanoseconds() - began;
    atomic_store_explicit(&group->is_awaited, false, memory_order_relaxed);
    pthread_mutex_unlock(&group->lock);

    if (status == STATUS_OK && group->backend->await && group->world_size > 1)
        group->backend->await(group->state, ticket);
    return status;
}

enum status collective_wait(struct collective *group, uint64_t ticket, struct error *err)
{
    return finish(group, NULL, ticket, err);
}

static enum status run_from_host(struct collective *group, const struct operation *operation,
                                 struct error *err)
{
    struct operation copy;
    enum status status = bounce_buffer_copy_in(&group->bounce, operation, &copy, err);
    if (status == STATUS_OK)
        status = finish(group, &copy, 0, err);
    return status == STATUS_OK ? bounce_buffer_copy_out(&group->bounce, operation, err) : status;
}

static enum status compare_signatures(struct collective *group, const struct operation *operation,
                                      struct error *err)
{
    struct signature *all = memory_new((size_t)group->world_size, sizeof *all);
    signature_make(&all[group->rank], operation);
    enum status status = run_from_host(
        group, &(struct operation){OPERATION_ALL_GATHER, ITEM_BYTE, all, .count = sizeof *all}, err);
    for (int peer = 0; status == STATUS_OK && peer < group->world_size; peer++)
        status = signature_check(&all[group->rank], group->rank, &all[peer], peer, err);
    free(all);
    return status;
}

static bool skips_signatures(const struct collective *group)
{
    return group->backend->await && group->world_size > 1;
}

enum status collective_run(struct collective *group, const struct operation *operation, struct error *err)
{
    if (!operation->is_on_host || !skips_signatures(group))
        return finish(group, operation, 0, err);

    enum status status =
        operation->kind == OPERATION_EXCHANGE ? STATUS_OK : compare_signatures(group, operation, err);
    return status == STATUS_OK ? run_from_host(group, operation, err) : status;
}

enum status collective_fence(struct collective *group, const char *purpose, struct error *err)
{
    return skips_signatures(group) ? compare_signatures(group, &(struct operation){.purpose = purpose}, err)
                                   : STATUS_OK;
}

void collective_abort(struct collective *group)
{
    pthread_mutex_lock(&group->lock);
    if (group->status == STATUS_OK)
        group->status = error_set(&group->failure, STATUS_BROKEN, "the group was aborted");
    pthread_mutex_unlock(&group->lock);
    FAULT_POINT("abort");
    group->backend->abort(group->state);
}

enum status collective_status(struct collective *group, struct error *err)
{
    pthread_mutex_lock(&group->lock);
    enum status status = group->status;
    if (status != STATUS_OK)
        *err = group->failure;
    pthread_mutex_unlock(&group->lock);
    return status;
}

bool collective_is_awaited(const struct collective *group)
{
    return group->is_awaited;
}

void collective_retire(struct collective *group)
{
    if (group->is_retired)
        return;

    struct error ignored;
    group->is_retired = true;
    collective_abort(group);
    finish(group, NULL, group->issued, &ignored);
    if (group->backend->retire)
        group->backend->retire(group->state);
}

bool collective_is_ordered(const struct collective *group)
{
    return !skips_signatures(group);
}

enum status collective_listen(const struct backend *backend, const struct group_config *config,
                              struct collective **out, struct text *address, struct error *err)
{
    void *state = NULL;
    enum status status = backend->listen(config, &state, address, err);
    if (status != STATUS_OK)
        return error_wrap(err, status, "backend %s", backend->name);

    struct collective *group = memory_new(1, sizeof *group);
    *group = (struct collective){
        .backend = backend,
        .state = state,
        .arena = {.device = config->device},
        .rank = config->rank,
        .world_size = config->world_size,
        .is_staged = !backend->await && !config->device->ops->is_host,
        .bounce = {*config, .is_on_device = backend->await != NULL},
    };
    group->capacity = 16;
    group->queue = memory_new(group->capacity, sizeof *group->queue);
    pthread_mutex_init(&group->lock, NULL);
    pthread_cond_init(&group->queued, NULL);
    pthread_cond_init(&group->finished, NULL);

    /* If the thread does not start, nothing overlaps, but everything works. A staged group has none, because
     * only the training thread may use the GPU. */
    if (backend->overlaps && !group->is_staged && config->world_size > 1)
        group->has_background_thread =
            pthread_create(&group->background_thread, NULL, run_in_background, group) == 0;
    *out = group;
    return STATUS_OK;
}

enum status collective_connect(struct collective *group, struct address *addresses, struct error *err)
{
    group->is_awaited = true;
    enum status status = group->backend->connect(group->state, addresses, err);
    group->is_awaited = false;
    return status == STATUS_OK ? status : error_wrap(err, status, "backend %s", group->backend->name);
}

void collective_destroy(struct collective *group)
{
    if (!group)
        return;

    if (group->has_background_thread) {
        pthread_mutex_lock(&group->lock);
        bool is_running = group->is_running;
        group->is_closing = true;
        pthread_cond_signal(&group->queued);
        pthread_mutex_unlock(&group->lock);
        if (is_running)
            group->backend->abort(group->state);
        pthread_join(group->background_thread, NULL);
    }

    group->backend->close(group->state);
    bounce_buffer_free(&group->bounce);
    device_arena_release(&group->arena);
    pthread_cond_destroy(&group->finished);
    pthread_cond_destroy(&group->queued);
    pthread_mutex_destroy(&group->lock);
    free(group->queue);
    free(group);
}

static enum status allocate(struct collective *group, size_t bytes, bool common, void *out, struct error *err)
{
    if (!group->backend->allocate || group->is_staged || group->world_size == 1)
        return device_arena_allocate(&group->arena, bytes, out, err);

    void *memory = NULL;
    enum status status = group->backend->allocate(group->state, bytes, common, &memory, err);
    memcpy(out, &memory, sizeof memory);
    return status;
}

enum status collective_allocate(struct collective *group, size_t bytes, void *out, struct error *err)
{
    return allocate(group, bytes, false, out, err);
}

enum status collective_allocate_replicated(struct collective *group, size_t bytes, void *out,
                                           struct error *err)
{
    enum status status = collective_wait(group, group->issued, err);
    return status == STATUS_OK ? allocate(group, bytes, true, out, err) : status;
}
