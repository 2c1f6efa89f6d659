#include "worker/elastic/block.h"

#include "rpc/proto/message.h"

#include <stdlib.h>
#include <string.h>

enum { BLOCK_VERSION = 1 };

char *block_header_name(const char *tensor)
{
    return string_format("block/%s", tensor);
}

char *block_array_name(const char *tensor, size_t index)
{
    return string_format("block-array/%s#%zu", tensor, index);
}

void block_pack_header(const struct block *block, struct text *out)
{
    BlockHeader header = BLOCK_HEADER__INIT;
    header.version = BLOCK_VERSION;
    header.description = block->description;
    for (size_t i = 0; i < block->array_count; i++) {
        BlockArray *array = *MESSAGE_APPEND(&header, arrays) = message_create(&block_array__descriptor);
        array->name = string_copy(block->arrays[i].name);
        array->bytes = block->arrays[i].bytes;
        array->is_on_host = block->arrays[i].is_on_host;
    }
    message_pack(&header, out);
    MESSAGE_CLEAR(&header, arrays);
    free(header.arrays);
}

/* Leaves the arrays without their data. */
static enum status unpack_header(ProtobufCBinaryData bytes, struct block_copy *out, struct error *err)
{
    const BlockHeader *header = out->header = message_unpack(&block_header__descriptor, bytes);
    if (!header)
        return error_set(err, STATUS_INVALID, "its header is malformed");
    if (header->version != BLOCK_VERSION)
        return error_set(err, STATUS_INVALID, "it has the version %u, and this troupe reads %d",
                         header->version, BLOCK_VERSION);

    out->arrays = memory_new(header->n_arrays, sizeof *out->arrays);
    out->on_host = memory_new(header->n_arrays, sizeof *out->on_host);
    for (size_t i = 0; i < header->n_arrays; i++) {
        const BlockArray *array = header->arrays[i];
        out->arrays[i] = (struct block_array){array->name, NULL, array->bytes, array->is_on_host};
    }
    out->block = (struct block){header->description, out->arrays, header->n_arrays};
    return STATUS_OK;
}

void block_copy_free(struct block_copy *copy)
{
    for (size_t i = 0; copy->on_host && i < copy->header->n_arrays; i++)
        text_free(&copy->on_host[i]);
    device_arena_release(&copy->on_device);
    free(copy->on_host);
    free(copy->arrays);
    message_free(copy->header);
    *copy = (struct block_copy){0};
}

void block_copy_prepend(struct block_copy *copy, struct block_array array)
{
    size_t count = copy->block.array_count++;
    copy->block.arrays = copy->arrays = memory_resize(copy->arrays, (count + 1) * sizeof array);
    memmove(copy->arrays + 1, copy->arrays, count * sizeof array);
    copy->arrays[0] = array;
}

enum status block_send(const struct block *block, const struct process_group *group, size_t to,
                       struct p2p_batch *batch, struct error *err)
{
    struct text header = {0};
    block_pack_header(block, &header);
    enum status status = process_group_send(group, to, &header, err);
    text_free(&header);

    for (size_t i = 0; status == STATUS_OK && i < block->array_count; i++) {
        const struct block_array *array = &block->arrays[i];
        if (array->is_on_host || array->bytes == 0)
            status = process_group_send_buffer(group, to, array->data, array->bytes, err);
        else
            p2p_batch_send(batch, to, (void *)array->data, array->bytes);
    }
    return status;
}

/* An array that would crowd the GPU arrives in pinned memory, which the host can read. */
static enum status make_room(struct device_arena *arena, struct block_array *array, struct error *err)
{
    const struct device_ops *ops = arena->device->ops;
    enum status status = ops->is_host || ops->has_room(arena->device, array->bytes)
                             ? device_arena_allocate(arena, array->bytes, &array->data, err)
                             : STATUS_NO_MEMORY;
    if (status != STATUS_NO_MEMORY || ops->is_host)
        return status;

    void *pinned = NULL;
    status = ops->allocate_pinned(arena->device, array->bytes, &pinned, err);
    if (status == STATUS_OK)
        device_arena_adopt(arena, pinned);
    array->data = pinned;
    array->is_on_host = true;
    return status;
}

static enum status receive_array(const struct process_group *group, size_t from, struct p2p_batch *batch,
                                 struct block_copy *copy, size_t index, struct error *err)
{
    struct block_array *array = &copy->arrays[index];
    if (array->is_on_host || array->bytes == 0) {
        void *memory = text_extend(&copy->on_host[index], array->bytes);
        array->data = memory;
        return process_group_receive_buffer(group, from, memory, array->bytes, err);
    }

    enum status status = make_room(&copy->on_device, array, err);
    if (status == STATUS_OK)
        p2p_batch_receive(batch, from, (void *)array->data, array->bytes);
    return status;
}

enum status block_receive(const struct process_group *group, size_t from, struct device *device,
                          struct p2p_batch *batch, struct block_copy *out, struct error *err)
{
    *out = (struct block_copy){.on_device = {.device = device}};
    struct text header = {0};
    enum status status = process_group_receive(group, from, &header, err);
    if (status == STATUS_OK)
        status = unpack_header(message_bytes(&header), out, err);
    text_free(&header);

    for (size_t i = 0; status == STATUS_OK && i < out->block.array_count; i++)
        status = receive_array(group, from, batch, out, i, err);
    return status;
}

enum status block_read(const struct checkpoint *checkpoint, const char *tensor, struct block_copy *out,
                       struct error *err)
{
    *out = (struct block_copy){0};
    ProtobufCBinaryData bytes = {0};
    enum status status = checkpoint_find_bytes(checkpoint, block_header_name(tensor), &bytes, err);
    if (status == STATUS_OK)
        status = unpack_header(bytes, out, err);

    for (size_t i = 0; status == STATUS_OK && i < out->block.array_count; i++) {
        status = checkpoint_find_bytes(checkpoint, block_array_name(tensor, i), &bytes, err);
        out->arrays[i] = (struct block_array){out->arrays[i].name, bytes.data, bytes.len, .is_on_host = true};
    }
    return status == STATUS_OK
               ? status
               : error_wrap(err, status, "%s: the optimizer's state for %s", checkpoint->folder, tensor);
}
