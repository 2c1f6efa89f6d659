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
    for (size_t array = 0; array < sharding_array_limit(partition->sharding); array++) {
        const char *name = sharding_array_name(partition->sharding, array);
        for (size_t tensor = 0; sharding_has_array(partition->sharding, array) && tensor < tensors.count;
             tensor++) {
            struct range ours = partition_owned(partition, tensor, store->rank);
            if (ours.count > 0)
                *APPEND(out->items, out->count) =
                    (struct entry){checkpoint_part_name(name, tensors.entries[tensor].name, ours.first),
                                   "F32", ours.count, ours.count * sizeof(float),
                                   .data = shard_store_at(store, shard, array, tensor, ours.first)};
        }
    }
}

/* Takes `name`. */
static struct entry *add_bytes(struct entries *entries, char *name, const void *data, size_t bytes,
                               bool is_on_host)
{
    struct entry *entry = APPEND(entries->items, entries->count);
    *entry = (struct entry){name, "U8", bytes, bytes, data, .is_on_host = is_on_host};
    return entry;
}

/* Takes both. */
static void add_text(struct entries *entries, char *name, struct text text)
{
    add_bytes(entries, name, text.data, text.length, true)->owned = text;
}

static enum status list_tensor(const struct elastic_client *client, size_t tensor, struct entries *out,
                               struct error *err)
{
    const struct tensor_entry *parameter = &client->sharding->tensors.entries[tensor];
    struct block block = {0};
    enum status status = client->blocks.get(client->context, tensor, &block, err);
    if (status != STATUS_OK)
        return status;

    /* A checkpoint has one form at every stage. */
    struct block_array weights = {.data = parameter->data, parameter->bytes};
    if (sharding_has_parameters_in_blocks(client->sharding)) {
        weights = *block.arrays++;
        block.array_count--;
    }

    struct text header = {0};
    block_pack_header(&block, &header);
    add_bytes(out, checkpoint_parameter_name(parameter->name), weights.data, weights.bytes,
              weights.is_on_host);
    add_text(out, block_header_name(parameter->name), header);
    for (size_t i = 0; i < block.array_count; i++) {
        const struct block_array *array = &block.arrays[i];
        add_bytes(out, block_array_name(parameter->name, i), array->data, array->bytes, array->is_on_host);
    }
    return STATUS_OK;
}

static enum status list_blocks(const struct shard_store *store, const struct elastic_client *client,
                               struct entries *out, struct state_files *files, struct error *err)
{
    enum status status = STATUS_OK;
    if (store->rank == 0) {
        struct text saved = {0};
        status = client->save(client->context, &saved, files, err);
        add_text(out, string_copy(CHECKPOINT_CLIENT_STATE), saved);
    }
    for (size_t tensor = 0; status == STATUS_OK && tensor < client->sharding->tensors.count; tensor++)
        if (partition_owned(store->partition, tensor, store->rank).count > 0)
            status = list_tensor(client, tensor, out, err);
    return status;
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

/* A job at stage 3 is short of memory. */
static enum status write_image(const struct entries *entries, const struct shard_store *store,
                               struct shard_image *out, struct error *err)
{
    struct text header = {0};
    write_header(entries, &header);
    size_t size = header.length;
    for (size_t i = 0; i < entries->count; i++)
        size += entries->items[i].bytes;

    enum status status = shard_image_begin(out, size, store->partition->sharding->zero_stage == 3, err);
    if (status == STATUS_OK)
        status = shard_image_append(out, NULL, header.data, header.length, err);
    for (const struct entry *entry = entries->items;
         status == STATUS_OK && entry < entries->items + entries->count; entry++)
        status =
            shard_image_append(out, entry->is_on_host ? NULL : store->device, entry->data, entry->bytes, err);
    text_free(&header);
    return status == STATUS_OK ? status : error_wrap(err, status, "the copy of a checkpoint");
}

enum status snapshot_take(const struct shard_store *store, const struct elastic_client *client,
                          struct shard_image *out, struct state_files *files, struct error *err)
{
    struct entries entries = {0};
    enum status status = STATUS_OK;
    if (client->sharding->kind == STATE_IN_BLOCKS)
        status = list_blocks(store, client, &entries, files, err);
    else
        list_arrays(store, &entries);
    if (status == STATUS_OK)
        status = write_image(&entries, store, out, err);

    for (size_t i = 0; i < entries.count; i++) {
        free(entries.items[i].name);
        text_free(&entries.items[i].owned);
    }
    free(entries.items);
    return status;
}
