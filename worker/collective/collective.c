/* Sends each operation to the back end that carries its memory: NCCL, or the one on the host, through its
 * queue and if need be through a bounce buffer. */
#include "worker/collective/collective.h"

#include "base/clock.h"
#include "base/fault.h"
#include "base/memory.h"
#include "worker/collective/backend.h"
#include "worker/collective/bounce_buffer.h"
#include "worker/collective/device_backend.h"
#include "worker/collective/operation_queue.h"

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
    bool is_retired;
    bool is_staged; /* the device is a GPU, so the back end cannot reach its memory */
    struct bounce_buffer bounce;
    atomic_bool is_awaited;
    struct operation_queue queue; /* which also keeps the failure */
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

static enum status run_on_host(void *context, const struct operation *operation, struct error *err)
{
    struct collective *group = context;
    if (group->world_size == 1)
        return STATUS_OK;
    if (group->is_staged && !operation->is_on_host)
        return run_staged(group, operation, err);
    return group->backend->run(group->state, operation, err);
}

/* NCCL connects to a peer when it first needs it, so even queueing may wait for one. */
static uint64_t start_on_device(struct collective *group, const struct operation *operations, size_t count)
{
    struct error err;
    uint64_t ticket = 0;
    group->is_awaited = true;
    if (collective_status(group, &err) == STATUS_OK)
        operation_queue_note(
            &group->queue,
            group->device_backend->enqueue(group->device_state, operations, count, &ticket, &err), &err);
    group->is_awaited = false;
    return ticket;
}

uint64_t collective_start(struct collective *group, const struct operation *operations, size_t count)
{
    return group->device_backend ? start_on_device(group, operations, count)
                                 : operation_queue_add(&group->queue, operations, count);
}

static _Atomic int64_t nanoseconds_waited;

int64_t collective_nanoseconds(void)
{
    return nanoseconds_waited;
}

/* With `operation`, runs that in place of waiting for `ticket`. */
static enum status finish(struct collective *group, const struct operation *operation, uint64_t ticket,
                          struct error *err)
{
    atomic_store_explicit(&group->is_awaited, true, memory_order_relaxed);
    int64_t began = clock_nanoseconds();
    enum status status = operation ? operation_queue_run(&group->queue, operation, err)
                                   : operation_queue_wait(&group->queue, ticket, err);
    nanoseconds_waited += clock_nanoseconds() - began;
    atomic_store_explicit(&group->is_awaited, false, memory_order_relaxed);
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

    enum status status =
        operation_queue_note(&group->queue, group->device_backend->drain(group->device_state, err), err);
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
    operation_queue_note(&group->queue, STATUS_BROKEN, &(struct error){"the group was aborted"});
    FAULT_POINT("abort");
    group->backend->abort(group->state);
    if (group->device_backend)
        group->device_backend->abort(group->device_state);
}

enum status collective_status(struct collective *group, struct error *err)
{
    return operation_queue_note(&group->queue, STATUS_OK, err);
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
        operation_queue_note(&group->queue, group->backend->check_peers(group->state, &err), &err) !=
            STATUS_OK)
        collective_abort(group);
}

void collective_retire(struct collective *group)
{
    if (group->is_retired)
        return;

    struct error ignored;
    group->is_retired = true;
    collective_abort(group);
    finish(group, NULL, group->queue.issued, &ignored);
    if (group->device_backend)
        group->device_backend->retire(group->device_state);
}

bool collective_is_on_device(const struct collective *group)
{
    return group->device_backend != NULL;
}

bool collective_overlaps(const struct collective *group)
{
    return group->device_backend || group->queue.has_background_thread;
}

bool collective_sums_in_rank_order(const struct collective *group)
{
    const struct backend *backend = group->backend;
    return !group->device_backend &&
           (!backend->sums_in_rank_order || backend->sums_in_rank_order(group->state));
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
    if (backend == &gloo_backend && hierarchy_fits(config))
        backend = &hierarchy_backend;

    struct collective *group = memory_new(1, sizeof *group);
    *group = (struct collective){
        .backend = backend,
        .arena = {.device = config->device},
        .rank = config->rank,
        .world_size = config->world_size,
        .is_staged = !config->device->ops->is_host,
        .bounce = {.config = *config},
        .queue = {run_on_host, .context = group},
    };

    struct group_config of_backend = *config;
    of_backend.is_awaited = &group->is_awaited;
    enum status status = backend->listen(&of_backend, &group->state, address, err);
    if (status != STATUS_OK) {
        free(group);
        return error_wrap(err, status, "backend %s", backend->name);
    }

    /* A staged group has no thread, because only the training thread may use the GPU. */
    operation_queue_open(&group->queue, backend->overlaps && !group->is_staged && config->world_size > 1);
    if (config->device_backend && config->world_size > 1)
        status = listen_on_device(group, config, address, err);
    if (status != STATUS_OK) {
        collective_destroy(group);
        return status;
    }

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

    if (operation_queue_stop(&group->queue))
        group->backend->abort(group->state);
    operation_queue_close(&group->queue);

    if (group->device_backend)
        group->device_backend->close(group->device_state);
    group->backend->close(group->state);
    bounce_buffer_free(&group->bounce);
    device_arena_release(&group->arena);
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
    if (memory && group->backend->release)
        group->backend->release(group->state, memory);
}

enum status collective_allocate_replicated(struct collective *group, size_t bytes, void *out,
                                           struct error *err)
{
    enum status status = finish(group, NULL, group->queue.issued, err);
    return status == STATUS_OK ? allocate(group, bytes, true, out, err) : status;
}
