#include "worker/collective/bounce_buffer.h"

#include "base/memory.h"
#include "base/numbers.h"

/* The bytes that an operation reads and writes on this rank, as offsets in the copy, and where the
 * first of each lies in the original. */
struct footprint {
    struct range read, written;
    char *read_at, *written_at;
};

static struct footprint footprint_of(const struct operation *operation, const struct group_config *config)
{
    if (operation->kind == OPERATION_EXCHANGE) {
        size_t sent = operation->send.peer == NOBODY ? 0 : operation->send.bytes;
        size_t received = operation->receive.peer == NOBODY ? 0 : operation->receive.bytes;
        return (struct footprint){
            {0, sent}, {sent, received}, operation->send.buffer, operation->receive.buffer};
    }

    size_t part = operation->count * operation->type;
    struct range first = {0, part}, ours = {part * (size_t)config->rank, part},
                 all = {0, part * (size_t)config->world_size};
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

static enum status grow(struct bounce_buffer *bounce, size_t bytes, struct error *err)
{
    if (bounce->memory && bytes <= bounce->capacity)
        return STATUS_OK;

    size_t capacity = size_max(2 * bounce->capacity, size_max(bytes, DEVICE_CHUNK_BYTES));
    void *memory;
    enum status status = pages_map(capacity, &memory, err);
    if (status == STATUS_OK) {
        bounce_buffer_free(bounce);
        bounce->memory = memory;
        bounce->capacity = capacity;
    }
    return status;
}

enum status bounce_buffer_copy_in(struct bounce_buffer *bounce, const struct operation *original,
                                  struct operation *out, struct error *err)
{
    struct footprint footprint = footprint_of(original, &bounce->config);
    enum status status = grow(bounce,
                              size_max(footprint.read.first + footprint.read.count,
                                       footprint.written.first + footprint.written.count),
                              err);
    if (status != STATUS_OK)
        return status;

    *out = *original;
    out->buffer = out->send.buffer = bounce->memory;
    out->receive.buffer = bounce->memory + footprint.written.first;
    struct device *device = bounce->config.device;
    return device->ops->download(device, bounce->memory + footprint.read.first, footprint.read_at,
                                 footprint.read.count, err);
}

void bounce_buffer_copy_out(struct bounce_buffer *bounce, const struct operation *original)
{
    struct footprint footprint = footprint_of(original, &bounce->config);
    device_upload(bounce->config.device, footprint.written_at, bounce->memory + footprint.written.first,
                  footprint.written.count);
}

void bounce_buffer_free(struct bounce_buffer *bounce)
{
    pages_unmap(bounce->memory, bounce->capacity);
}
