#include "worker/collective/detour.h"

#include "base/memory.h"
#include "base/numbers.h"

/* The bytes that an operation reads and writes on this rank, as offsets in the copy, and where the
 * first of each lies in the original. */
struct footprint {
    struct range read, written;
    char *read_at, *written_at;
};

static struct footprint footprint_of(const struct operation *operation, const struct membership *membership)
{
    if (operation->kind == OPERATION_EXCHANGE) {
        size_t sent = operation->send.peer == NOBODY ? 0 : operation->send.bytes;
        size_t received = operation->receive.peer == NOBODY ? 0 : operation->receive.bytes;
        return (struct footprint){
            {0, sent}, {sent, received}, operation->send.buffer, operation->receive.buffer};
    }

    size_t part = operation->count * operation->type;
    struct range first = {0, part}, ours = {part * (size_t)membership->rank, part},
                 all = {0, part * (size_t)membership->world_size};
    struct range read = operation->kind == OPERATION_REDUCE_SCATTER ? all
                        : operation->kind == OPERATION_ALL_GATHER   ? ours
                                                                    : first;
    struct range written = operation->kind == OPERATION_REDUCE_SCATTER ? ours
                           : operation->kind == OPERATION_ALL_GATHER   ? all
                                                                       : first;
    char *buffer = operation->buffer;
    return (struct footprint){read, written, part ? buffer + read.first : NULL,
                              part ? buffer + written.first : NULL};
}

static enum status grow(struct detour *detour, size_t bytes, struct error *err)
{
    if (detour->memory && bytes <= detour->capacity)
        return STATUS_OK;

    struct device *device = detour->membership.device;
    size_t capacity = size_max(2 * detour->capacity, size_max(bytes, DEVICE_CHUNK_BYTES));
    void *memory;
    enum status status = detour->is_on_device ? device->ops->allocate(device, capacity, &memory, err)
                                              : pages_map(capacity, &memory, err);
    if (status == STATUS_OK) {
        detour_free(detour);
        detour->memory = memory;
        detour->capacity = capacity;
    }
    return status;
}

static enum status move(struct device *device, bool to_device, void *to, const void *from, size_t bytes,
                        struct error *err)
{
    if (!to_device)
        return device->ops->download(device, to, from, bytes, err);
    device_upload(device, to, from, bytes);
    return STATUS_OK;
}

enum status detour_enter(struct detour *detour, const struct operation *original, struct operation *out,
                         struct error *err)
{
    struct footprint print = footprint_of(original, &detour->membership);
    enum status status =
        grow(detour, size_max(print.read.first + print.read.count, print.written.first + print.written.count),
             err);
    if (status != STATUS_OK)
        return status;

    *out = *original;
    out->buffer = out->send.buffer = detour->memory;
    out->receive.buffer = detour->memory + print.written.first;
    return move(detour->membership.device, detour->is_on_device, detour->memory + print.read.first,
                print.read_at, print.read.count, err);
}

enum status detour_leave(struct detour *detour, const struct operation *original, struct error *err)
{
    struct footprint print = footprint_of(original, &detour->membership);
    return move(detour->membership.device, !detour->is_on_device, print.written_at,
                detour->memory + print.written.first, print.written.count, err);
}

void detour_free(struct detour *detour)
{
    struct device *device = detour->membership.device;
    if (!detour->is_on_device)
        pages_unmap(detour->memory, detour->capacity);
    else if (detour->memory)
        device->ops->release(device, detour->memory);
}
