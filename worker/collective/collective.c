/* The queue in front of a back end. Operations leave it in order, run by whichever thread is free: the one
 * that waits or, for a back end that overlaps, a background thread. A back end on the device has its own
 * queue there, and gets each operation at once. */
#include "worker/collective/collective.h"

#include "base/clock.h"
#include "base/fault.h"
#include "base/memory.h"
#include "worker/collective/backend.h"
#include "worker/collective/bounce_buffer.h"
#include "worker/collective/device_backend.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

struct collective {
    const struct backend *backend;
    void *state;
    const struct device_backend *device_backend; /* may be NULL */
    void *device_state;
    struct device_arena arena;
    int rank, world_size;
    pthread_t background_thread;
    bool has_background_thread, is_retired;
    bool is_staged; /* the device is a GPU, so the back end cannot reach its memory */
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
    if (status == STATUS_OK)
        bounce_buffer_copy_out(&group->bounce, operation);
    return status;
}

static enum status run(struct collective *group, const struct operation *operation, struct error *err)
{
    if (group->world_size == 1)
        return STATUS_OK;
    if (group->is_staged && !operation->is_on_host)
        return run_staged(group, operation, err);
    return group->backend->run(group->state, operation, err);
}

/* With the lock held. Keeps the first failure. */
static void note(struct collective *group, enum status status, const struct error *err)
{
    if (status != STATUS_OK && group->status == STATUS_OK) {
        group->status = status;
        group->failure = *err;
    }
}

/* The same without the lock. Returns the group's status. */
static enum status settle(struct collective *group, enum status status, struct error *err)
{
    pthread_mutex_lock(&group->lock);
    note(group, status, err);
    status = group->status;
    if (status != STATUS_OK)
        *err = group->failure;
    pthread_mutex_unlock(&group->lock);
    return status;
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
    note(group, status, &err);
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

/* NCCL connects to a peer when it first needs it, so even queueing may wait for one. */
static uint64_t start_on_device(struct collective *group, const struct operation *operations, size_t count)
{
    struct error err;
    uint64_t ticket = 0;
    group->is_awaited = true;
    if (collective_status(group, &err) == STATUS_OK)
        settle(group, group->device_backend->enqueue(group->device_state, operations, count, &ticket, &err),
               &err);
    group->is_awaited = false;
    return ticket;
}

uint64_t collective_start(struct collective *group, const struct operation *operations, size_t count)
{
    if (group->device_backend)
        return start_on_device(group, operations, count);

    pthread_mutex_lock(&group->lock);
    for (size_t i = 0; i < count; i++)
        enqueue(group, &operations[i]);
    uint64_t ticket = group->issued;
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
    return status;
}

enum status collective_wait(struct collective *group, uint64_t ticket, struct error *err)
{
    if (!group->device_backend)
        return finish(group, NULL, ticket, err);

    enum status status = collective_status(group, err);
    if (status == STATUS_OK)
        group->device_backend->await(group->device_state, ticket);
    else /* so that no buffer is in use once this returns */
        group->device_backend->retire(group->device_state);
    return status;
}

enum status collective_run(struct collective *group, const struct operation *operation, struct error *err)
{
    if (!group->device_backend)
        return finish(group, operation, 0, err);
    if (!operation->is_on_host)
        return collective_wait(group, collective_start(group, operation, 1), err);

    enum status status = settle(group, group->device_backend->drain(group->device_state, err), err);
    return status == STATUS_OK ? finish(group, operation, 0, err) : status;
}

enum status collective_fence(struct collective *group, const char *purpose, struct error *err)
{
    struct operation barrier = {OPERATION_ALL_REDUCE, ITEM_DOUBLE,        &(double){0},
                                .count = 1,           .is_on_host = true, .purpose = purpose};
    return group->device_backend ? collective_run(group, &barrier, err) : STATUS_OK;
}

void collective_abort(struct collective *group)
{
    settle(group, STATUS_BROKEN, &(struct error){"the group was aborted"});
    FAULT_POINT("abort");
    group->backend->abort(group->state);
    if (group->device_backend)
        group->device_backend->abort(group->device_state);
}

enum status collective_status(struct collective *group, struct error *err)
{
    return settle(group, STATUS_OK, err);
}

static bool is_running_on_device(const struct collective *group)
{
    return group->device_backend && group->device_backend->is_running(group->device_state);
}

bool collective_is_awaited(const struct collective *group)
{
    return group->is_awaited || is_running_on_device(group);
}

void collective_check_peers(struct collective *group)
{
    struct error err;
    if (is_running_on_device(group) && group->backend->check_peers &&
        settle(group, group->backend->check_peers(group->state, &err), &err) != STATUS_OK)
        collective_abort(group);
}

void collective_retire(struct collective *group)
{
    if (group->is_retired)
        return;

    struct error ignored;
    group->is_retired = true;
    collective_abort(group);
    finish(group, NULL, group->issued, &ignored);
    if (group->device_backend)
        group->device_backend->retire(group->device_state);
}

bool collective_is_on_device(const struct collective *group)
{
    return group->device_backend != NULL;
}

/* With a back end on the device, an address is the host's, then that one's, then its length in one byte. */
static enum status listen_on_device(struct collective *group, const struct group_config *config,
                                    struct text *address, struct error *err)
{
    size_t before = address->length;
    enum status status = config->device_backend->listen(config, &group->device_state, address, err);
    if (status != STATUS_OK)
        return error_wrap(err, status, "backend %s", config->device_backend->name);

    uint8_t length = (uint8_t)(address->length - before);
    group->device_backend = config->device_backend;
    text_append(address, &length, sizeof length);
    return STATUS_OK;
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
        .is_staged = !config->device->ops->is_host,
        .bounce = {.config = *config},
    };
    group->capacity = 16;
    group->queue = memory_new(group->capacity, sizeof *group->queue);
    pthread_mutex_init(&group->lock, NULL);
    pthread_cond_init(&group->queued, NULL);
    pthread_cond_init(&group->finished, NULL);

    if (config->device_backend && config->world_size > 1)
        status = listen_on_device(group, config, address, err);
    if (status != STATUS_OK) {
        collective_destroy(group);
        return status;
    }

    /* If the thread does not start, nothing overlaps, but everything works. A staged group has none, because
     * only the training thread may use the GPU. */
    if (backend->overlaps && !group->is_staged && config->world_size > 1)
        group->has_background_thread =
            pthread_create(&group->background_thread, NULL, run_in_background, group) == 0;
    *out = group;
    return STATUS_OK;
}

/* Leaves the host's part in `address`, and returns the device's. */
static struct address split_address(struct address *address)
{
    const uint8_t *bytes = address->bytes;
    if (address->size == 0 || bytes[address->size - 1] >= address->size)
        return (struct address){0};

    size_t length = bytes[address->size - 1];
    address->size -= length + 1;
    return (struct address){bytes + address->size, length, .host = address->host};
}

/* The host goes first, since it can tell who is unreachable. */
enum status collective_connect(struct collective *group, struct address *addresses, struct error *err)
{
    struct address *on_device = memory_new((size_t)group->world_size, sizeof *on_device);
    for (int rank = 0; group->device_backend && rank < group->world_size; rank++)
        on_device[rank] = split_address(&addresses[rank]);

    group->is_awaited = true;
    const char *name = group->backend->name;
    enum status status = group->backend->connect(group->state, addresses, err);
    if (status == STATUS_OK && group->device_backend) {
        name = group->device_backend->name;
        status = group->device_backend->connect(group->device_state, on_device, err);
    }
    group->is_awaited = false;
    free(on_device);
    return status == STATUS_OK ? status : error_wrap(err, status, "backend %s", name);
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

    if (group->device_backend)
        group->device_backend->close(group->device_state);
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

void collective_release(struct collective *group, void *memory)
{
    device_arena_release_block(&group->arena, memory);
}

enum status collective_allocate_replicated(struct collective *group, size_t bytes, void *out,
                                           struct error *err)
{
    enum status status = finish(group, NULL, group->issued, err);
    return status == STATUS_OK ? allocate(group, bytes, true, out, err) : status;
}
