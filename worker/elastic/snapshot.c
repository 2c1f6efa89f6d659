#include "worker/elastic/snapshot.h"

#include "base/memory.h"

#include <stdlib.h>

/* One tensor of the file. */
struct entry {
    char *name;
    const char *dtype;
    size_t count, bytes;
    const void *data;
    bool is_on_host;
    struct text owned; /* may be what `data` points to */
};

struct entries {
    struct entry *items;
    size_t count;
};

static void list_arrays(const struct shard_store *store, struct entries *out)
{
    const struct partition *partition = store->partition;
    struct tensor_table tensors = partition->sharding->tensors;
    size_t shard = partition_own_shard(partition, store->rank);
    for (size_t array = 0; array < shard_store_array_count(store); array++) {
        for (size_t tensor = 0; tensor < tensors.count; tensor++) {
            struct range ours = partition_owned(partition, tensor, store->rank);
            if (ours.count > 0)
                *APPEND(out->items, out->count) =
                    (struct entry){checkpoint_part_name(array, tensors.entries[tensor].name, ours.first),
                                   "F32", ours.count, ours.count * sizeof(float),
                                   .data = shard_store_at(store, shard, array, tensor, ours.first)};
        }
    }
}

static void list_block(const struct elastic_client *client, size_t tensor, struct entries *out)
{
    const char *name = client->sharding->tensors.entries[tensor].name;
    struct block block = {0};
    struct text header = {0};
    client->blocks.get(client->context, tensor, &block);
    block_pack_header(&block, &header);
    *APPEND(out->items, out->count) =
        (struct entry){block_header_name(name), "U8",           header.length, header.length, header.data,
                       .is_on_host = true,      .owned = header};

    for (size_t i = 0; i < block.array_count; i++) {
        const struct block_array *array = &block.arrays[i];
        *APPEND(out->items, out->count) =
            (struct entry){block_array_name(name, i),      "U8", array->bytes, array->bytes, array->data,
                           .is_on_host = array->is_on_host};
    }
}

static void write_header(const struct entries *entries, struct text *out)
{
    struct header_entry *header = memory_new(entries->count, sizeof *header);
    for (size_t i = 0; i < entries->count; i++) {
        const struct entry *entry = &entries->items[i];
        header[i] = (struct header_entry){entry->name, entry->dtype, &entry->count, 1, entry->bytes};
    }
    safetensors_write_entries(header, entries->count, &(struct strings){0}, out);
    free(header);
}

static enum status write_data(const struct entry *entry, struct device *device, struct text *out,
                              struct error *err)
{
    if (entry->bytes == 0)
        return STATUS_OK;
    if (!entry->is_on_host)
        return device->ops->download(device, text_extend(out, entry->bytes), entry->data, entry->bytes, err);
    text_append(out, entry->data, entry->bytes);
    return STATUS_OK;
}

enum status snapshot_take(const struct shard_store *store, const struct elastic_client *client,
                          struct text *out, struct error *err)
{
    const struct sharding *sharding = client->sharding;
    struct entries entries = {0};
    list_arrays(store, &entries);
    for (size_t tensor = 0; sharding->kind == STATE_IN_BLOCKS && tensor < sharding->tensors.count; tensor++)
        if (partition_owned(store->partition, tensor, store->rank).count > 0)
            list_block(client, tensor, &entries);

    write_header(&entries, out);
    enum status status = STATUS_OK;
    for (size_t i = 0; i < entries.count; i++) {
        if (status == STATUS_OK)
            status = write_data(&entries.items[i], store->device, out, err);
        free(entries.items[i].name);
        text_free(&entries.items[i].owned);
    }
    free(entries.items);
    return status;
}
