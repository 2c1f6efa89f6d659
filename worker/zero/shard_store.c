#include "worker/zero/shard_store.h"

#include "base/floats.h"
#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

/* `earlier` is the same array of the old store, or NULL. `out` is the address of any kind of pointer. */
static enum status allocate(struct shard_store *store, const struct shard_store *old, void *earlier,
                            size_t bytes, void *out, struct error *err)
{
    if (!earlier || !device_arena_share(&store->arena, &old->arena, earlier))
        return device_arena_allocate(&store->arena, bytes, out, err);
    memcpy(out, &earlier, sizeof earlier);
    return STATUS_OK;
}

static bool may_take_over(const struct shard_store *store, const struct shard_store *old, size_t shard)
{
    return old && partition_cuts_alike(store->partition, old->partition) &&
           partition_holds(old->partition, old->rank, shard);
}

enum status shard_store_allocate_parameters(struct shard_store *store, const struct shard_store *old,
                                            struct collective *collective, struct error *err)
{
    const struct partition *partition = store->partition;
    size_t bytes = partition_parameter_layout(partition)->length * type_size(partition->sharding->precision);
    store->arena.device = store->device;
    if (partition->sharding->kind == STATE_IN_BLOCKS || partition->cuts_parameters)
        return STATUS_OK;
    if (!partition_is_sharded(partition))
        return allocate(store, old, may_take_over(store, old, 0) ? old->parameters : NULL, bytes,
                        &store->parameters, err);
    if (!partition->sharding->is_on_host)
        return device_arena_allocate(&store->arena, bytes, &store->parameters, err);
    if (partition_may_share_parameters(partition))
        return collective_allocate_replicated(collective, bytes, &store->parameters, err);
    return collective_allocate(collective, bytes, &store->parameters, err);
}

static bool is_mirror(const struct shard_store *store, const struct shard *shard)
{
    return shard->index != partition_own_shard(store->partition, store->rank);
}

static enum status add_shard(struct shard_store *store, const struct shard_store *old, size_t index,
                             struct error *err)
{
    const struct partition *partition = store->partition;
    const struct shard *earlier = may_take_over(store, old, index) ? shard_store_find(old, index) : NULL;
    struct shard *shard = APPEND(store->shards, store->shard_count);
    shard->index = index;
    shard->arrays = memory_new(sharding_array_limit(partition->sharding), sizeof *shard->arrays);

    size_t first = partition_keeps_weights_apart(partition, is_mirror(store, shard)) ? STATE_WEIGHTS
                                                                                     : STATE_FIRST_MOMENT;
    enum status status = STATUS_OK;
    for (size_t array = first; status == STATUS_OK && array < sharding_array_limit(partition->sharding);
         array++)
        if (sharding_has_array(partition->sharding, array))
            status = allocate(store, old, earlier ? earlier->arrays[array] : NULL,
                              sizeof(float) * partition->shard_length, &shard->arrays[array], err);
    return status;
}

enum status shard_store_allocate_shards(struct shard_store *store, const struct shard_store *old,
                                        struct error *err)
{
    enum status status = STATUS_OK;
    for (size_t index = 0; status == STATUS_OK && index < store->partition->shard_count; index++)
        if (partition_holds(store->partition, store->rank, index))
            status = add_shard(store, old, index, err);
    return status;
}

enum status shard_store_allocate_gradients(struct shard_store *store, struct error *err)
{
    const struct partition *partition = store->partition;
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && !partition->reduces_to_all && i < store->shard_count; i++)
        if (is_mirror(store, &store->shards[i]) || partition->sharding->kind == STATE_IN_BLOCKS)
            status = device_arena_allocate(&store->arena, sizeof(float) * partition->shard_length,
                                           &store->shards[i].gradient, err);
    return status;
}

void shard_store_free_gradients(struct shard_store *store)
{
    for (size_t i = 0; i < store->shard_count; i++) {
        device_arena_release_block(&store->arena, store->shards[i].gradient);
        store->shards[i].gradient = NULL;
    }
}

enum status shard_store_park(struct shard_store *store, struct error *err)
{
    enum status status = device_arena_park(&store->arena, &store->parameters, err);
    for (size_t i = 0; i < store->shard_count; i++)
        for (size_t array = 0;
             status == STATUS_OK && array < sharding_array_limit(store->partition->sharding); array++)
            status = device_arena_park(&store->arena, &store->shards[i].arrays[array], err);
    return status;
}

void shard_store_free(struct shard_store *store)
{
    device_arena_release(&store->arena);
    for (size_t i = 0; i < store->shard_count; i++)
        free(store->shards[i].arrays);
    free(store->shards);
    *store = (struct shard_store){store->partition, store->rank, .device = store->device};
}

void *shard_store_parameter(const struct shard_store *store, size_t tensor, size_t element)
{
    const struct partition *partition = store->partition;
    if (!store->parameters) /* the client's are never cut */
        return partition->sharding->tensors.entries[tensor].data;

    size_t offset = partition_parameter_layout(partition)->placements[tensor].offset + element;
    return (char *)store->parameters + offset * type_size(partition->sharding->precision);
}

enum status shard_store_read(const struct shard_store *store, size_t tensor, struct range elements,
                             float *out, struct error *err)
{
    struct device *device = store->device;
    uint32_t type = store->partition->sharding->precision;
    const void *source = shard_store_parameter(store, tensor, elements.first);
    if (type == TROUPE_FLOAT32)
        return device->ops->download(device, out, source, elements.count * sizeof *out, err);

    unsigned char *halves = memory_new(elements.count, 2);
    enum status status = device->ops->download(device, halves, source, elements.count * 2, err);
    elements_read((struct element){type == TROUPE_BFLOAT16 ? ELEMENT_BFLOAT : ELEMENT_FLOAT, 2, false},
                  halves, elements.count, out);
    free(halves);
    return status;
}

float shard_store_rounded(const struct shard_store *store, float weight)
{
    uint32_t type = store->partition->sharding->precision;
    return type == TROUPE_BFLOAT16  ? float_from_bfloat(bfloat_from_float(weight))
           : type == TROUPE_FLOAT16 ? float_from_half(half_from_float(weight))
                                    : weight;
}

const struct shard *shard_store_find(const struct shard_store *store, size_t index)
{
    const struct shard *shard = store->shards;
    while (shard->index != index)
        shard++;
    return shard;
}

float *shard_store_at(const struct shard_store *store, size_t index, size_t array, size_t tensor,
                      size_t element)
{
    float *memory = shard_store_find(store, index)->arrays[array];
    if (memory)
        return memory + partition_offset(store->partition, index, tensor, element);
    return array == STATE_WEIGHTS ? shard_store_parameter(store, tensor, element) : NULL;
}

const float *shard_store_gradient(const struct shard_store *store, const struct gradients *gradients,
                                  size_t index, size_t tensor, size_t element)
{
    const float *memory = shard_store_find(store, index)->gradient;
    return memory ? memory + partition_offset(store->partition, index, tensor, element)
                  : gradients_summed(gradients, tensor, element);
}

/* A value that was read from a 16-bit parameter and written back would otherwise round its master weight, and
 * lose every update that is too small to show yet. */
static enum status write_masters(const struct shard_store *store, float *masters, const float *values,
                                 size_t count, struct error *err)
{
    struct device *device = store->device;
    float *merged = memory_new(count, sizeof *merged);
    enum status status = device->ops->download(device, merged, masters, count * sizeof *merged, err);
    for (size_t i = 0; i < count; i++)
        if (values[i] != shard_store_rounded(store, merged[i]))
            merged[i] = values[i];
    if (status == STATUS_OK)
        device_upload(device, masters, merged, count * sizeof *merged);
    free(merged);
    return status;
}

enum status shard_store_write(const struct shard_store *store, size_t tensor, const float *values,
                              struct error *err)
{
    uint32_t type = store->partition->sharding->precision;
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < store->shard_count; i++) {
        struct range part = partition_part(store->partition, tensor, store->shards[i].index);
        if (part.count == 0)
            continue;
        float *weights = shard_store_at(store, store->shards[i].index, STATE_WEIGHTS, tensor, part.first);
        if (type == TROUPE_FLOAT32)
            device_upload(store->device, weights, values + part.first, part.count * sizeof *values);
        else
            status = write_masters(store, weights, values + part.first, part.count, err);
    }
    return status;
}

enum { SWAPPED_AT_ONCE = 1 << 20 };

static void swap_part(const struct shard_store *store, size_t shard, size_t array, size_t tensor,
                      float *spare)
{
    struct device *device = store->device;
    struct range part = partition_part(store->partition, tensor, shard);
    for (size_t done = 0; done < part.count; done += SWAPPED_AT_ONCE) {
        size_t count = size_min(SWAPPED_AT_ONCE, part.count - done);
        float *weights = shard_store_at(store, shard, STATE_WEIGHTS, tensor, part.first + done);
        float *other = shard_store_at(store, shard, array, tensor, part.first + done);
        device->ops->copy(device, spare, weights, count, false);
        device->ops->copy(device, weights, other, count, false);
        device->ops->copy(device, other, spare, count, false);
    }
}

enum status shard_store_swap(const struct shard_store *store, size_t array, struct error *err)
{
    struct device_arena arena = {.device = store->device};
    float *spare;
    enum status status = device_arena_allocate(&arena, SWAPPED_AT_ONCE * sizeof *spare, &spare, err);
    for (size_t i = 0; status == STATUS_OK && i < store->shard_count; i++)
        for (size_t tensor = 0; tensor < store->partition->sharding->tensors.count; tensor++)
            swap_part(store, store->shards[i].index, array, tensor, spare);
    device_arena_release(&arena);
    return status;
}
