#include "worker/collective/shm/control_block.h"

#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

enum status control_block_listen(struct control_block *control, const struct group_config *config,
                                 struct text *address, struct error *err)
{
    control->rank = config->rank;
    control->world_size = config->world_size;
    control->spin = event_count_spin_time(config->node_threads);
    control->segments = memory_new((size_t)control->world_size, sizeof *control->segments);
    pthread_mutex_init(&control->lock, NULL);
    if (control->rank != 0)
        return STATUS_OK;

    struct segment_name name;
    size_t size = sizeof(struct control_memory) + (size_t)control->world_size * sizeof(struct rank_slot);
    enum status status = segment_create(size, &control->own, &name, err);
    if (status == STATUS_OK) {
        control->memory = (void *)control->own.bytes;
        text_append(address, &name, sizeof name);
    }
    return status;
}

enum status control_block_connect(struct control_block *control, struct address *addresses, struct error *err)
{
    struct segment_name name;
    if (addresses[0].size != sizeof name)
        return error_set(err, STATUS_FAILED, "rank 0's address is malformed");
    memcpy(&name, addresses[0].bytes, sizeof name);

    pthread_mutex_lock(&control->lock);
    enum status status = control->rank == 0 ? STATUS_OK : segment_open(&name, &control->own, err);
    control->memory = (void *)control->own.bytes;
    bool is_aborted = control->is_aborted;
    pthread_mutex_unlock(&control->lock);

    if (is_aborted)
        control_block_abort(control);
    return status == STATUS_OK ? control_block_barrier(control, err) : status;
}

void control_block_abort(struct control_block *control)
{
    pthread_mutex_lock(&control->lock);
    control->is_aborted = true;
    if (control->memory) {
        atomic_store(&control->memory->is_broken, true);
        event_count_notify(&control->memory->event_count);
    }
    pthread_mutex_unlock(&control->lock);
}

void control_block_close(struct control_block *control)
{
    for (int owner = 0; owner < control->world_size; owner++)
        for (int i = 0; i < MAX_SEGMENTS; i++)
            segment_close(&control->segments[owner][i]);
    free(control->segments);
    segment_close(&control->own);
    pthread_mutex_destroy(&control->lock);
}

/* `seen` was read before the condition that turned out false. */
static enum status wait_for_change(struct control_block *control, unsigned seen, struct error *err)
{
    if (atomic_load(&control->memory->is_broken))
        return error_set(err, STATUS_BROKEN, "the job was stopped");
    event_count_wait(&control->memory->event_count, seen, control->spin);
    return STATUS_OK;
}

enum status control_block_barrier(struct control_block *control, struct error *err)
{
    struct control_memory *memory = control->memory;
    uint64_t everyone = ++control->barriers * (uint64_t)control->world_size;
    if (atomic_fetch_add(&memory->arrivals, 1) + 1 == everyone)
        event_count_notify(&memory->event_count);

    enum status status = STATUS_OK;
    while (status == STATUS_OK) {
        unsigned seen = event_count_read(&memory->event_count);
        if (atomic_load(&memory->arrivals) >= everyone)
            break;
        status = wait_for_change(control, seen, err);
    }
    return status;
}

enum status control_block_await(struct control_block *control, atomic_int *word, int value, struct error *err)
{
    enum status status = STATUS_OK;
    while (status == STATUS_OK) {
        unsigned seen = event_count_read(&control->memory->event_count);
        if (atomic_load(word) == value)
            break;
        status = wait_for_change(control, seen, err);
    }
    return status;
}

enum status control_block_allocate(struct control_block *control, size_t bytes, struct shared_address *out,
                                   struct error *err)
{
    int index = control->segment_count;
    if (index == MAX_SEGMENTS)
        return error_set(err, STATUS_NO_MEMORY, "more than %d buffers in shared memory", MAX_SEGMENTS);

    enum status status = segment_create(bytes, &control->segments[control->rank][index],
                                        &control->memory->slots[control->rank].segments[index], err);
    control->segment_count += status == STATUS_OK;
    *out = (struct shared_address){control->rank, index, 0};
    return status;
}

void control_block_release(struct control_block *control, const void *memory)
{
    for (int i = 0; i < control->segment_count; i++)
        if (control->segments[control->rank][i].bytes == memory)
            segment_discard(&control->segments[control->rank][i]);
}

enum status control_block_resolve(struct control_block *control, struct shared_address address, char **out,
                                  struct error *err)
{
    struct segment *segment = &control->segments[address.owner][address.segment];
    if (!segment->bytes) {
        enum status status =
            segment_open(&control->memory->slots[address.owner].segments[address.segment], segment, err);
        if (status != STATUS_OK)
            return error_wrap(err, status, "reach rank %d", address.owner);
    }
    *out = segment->bytes + address.offset;
    return STATUS_OK;
}

static bool locate_among(const struct control_block *control, int owner, const void *buffer,
                         struct shared_address *out)
{
    for (int i = 0; i < MAX_SEGMENTS; i++) {
        const struct segment *segment = &control->segments[owner][i];
        uintptr_t offset = (uintptr_t)buffer - (uintptr_t)segment->bytes;
        if (offset < segment->size) {
            *out = (struct shared_address){owner, i, offset};
            return true;
        }
    }
    return false;
}

bool control_block_locate(const struct control_block *control, const void *buffer, struct shared_address *out)
{
    return locate_among(control, control->rank, buffer, out) ||
           locate_among(control, 0 /* common */, buffer, out);
}
