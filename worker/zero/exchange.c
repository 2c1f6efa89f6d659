#include "worker/zero/exchange.h"

#include "base/memory.h"
#include "worker/collective/p2p_batch.h"

#include <stdlib.h>

/* Gradients */

/* Shards are cut as the sum is, so an owner passes its share of each bucket on to its mirrors. */
static void list_shares(const struct gradients *gradients, const struct shard_store *store,
                        struct p2p_batch *batch)
{
    const struct partition *partition = store->partition;
    for (size_t i = 0; i < partition->layout.bucket_count; i++) {
        const struct bucket *bucket = &partition->layout.buckets[i];
        size_t bytes = bucket->share * sizeof(float);
        for (size_t copy = 1; copy < partition->copies; copy++)
            p2p_batch_send(batch, partition_holder(partition, store->rank, copy),
                           gradients_share(gradients, bucket), bytes);
        for (const struct shard *shard = store->shards; shard < store->shards + store->shard_count; shard++)
            if (shard->gradient)
                p2p_batch_receive(batch, shard->index, shard->gradient + bucket->shard_offset, bytes);
    }
}

/* The sum is cut without regard to tensors, so each of a tensor's holders collects it from several ranks. */
static void list_tensor(const struct gradients *gradients, const struct shard_store *store, size_t tensor,
                        struct p2p_batch *batch)
{
    const struct partition *partition = store->partition;
    size_t shard = partition->owners[tensor];
    struct range ours = layout_owned(&partition->layout, tensor, store->rank);
    const float *summed = ours.count > 0 ? gradients_summed(gradients, tensor, ours.first) : NULL;
    for (size_t copy = 0; summed && copy < partition->copies; copy++)
        if (partition_holder(partition, shard, copy) != store->rank)
            p2p_batch_send(batch, partition_holder(partition, shard, copy), (void *)summed,
                           ours.count * sizeof(float));
    if (!partition_holds(partition, store->rank, shard))
        return;

    float *whole = shard_store_find(store, shard)->gradient + partition_offset(partition, shard, tensor, 0);
    for (size_t rank = 0; rank < partition->world_size; rank++) {
        struct range part = layout_owned(&partition->layout, tensor, rank);
        if (part.count > 0 && rank == store->rank)
            store->device->ops->copy(store->device, whole + part.first, summed, part.count, false);
        else if (part.count > 0)
            p2p_batch_receive(batch, rank, whole + part.first, part.count * sizeof(float));
    }
}

enum status gradients_send_to_holders(const struct gradients *gradients, const struct shard_store *store,
                                      const struct process_group *group, struct error *err)
{
    const struct sharding *sharding = store->partition->sharding;
    if (store->partition->reduces_to_all)
        return STATUS_OK;

    struct p2p_batch batch = {.rank = group->rank, .world_size = group->world_size};
    if (sharding->kind == STATE_IN_ARRAYS)
        list_shares(gradients, store, &batch);
    for (size_t tensor = 0; sharding->kind == STATE_IN_BLOCKS && tensor < sharding->tensors.count; tensor++)
        list_tensor(gradients, store, tensor, &batch);
    return p2p_batch_run(&batch, group->collective, err);
}

/* Parameters */

/* If a shard's weights lie apart from the flat parameters, copies some of them there, in that precision. */
static void copy_weights(const struct shard_store *store, const struct shard *shard, size_t to, size_t from,
                         size_t count)
{
    uint32_t precision = store->partition->sharding->precision;
    if (shard->arrays[STATE_WEIGHTS])
        store->device->ops->convert(
            store->device, vector_of((char *)store->parameters + to * type_size(precision), count, precision),
            vector_of(shard->arrays[STATE_WEIGHTS] + from, count, TROUPE_FLOAT32));
}

void parameters_take_own_weights(const struct shard_store *store)
{
    const struct layout *layout = &store->partition->layout;
    if (!store->parameters)
        return;
    if (!partition_is_sharded(store->partition)) {
        copy_weights(store, store->shards, 0, 0, store->partition->shard_length);
        return;
    }

    const struct shard *own = shard_store_find(store, store->rank);
    for (const struct bucket *bucket = layout->buckets; bucket < layout->buckets + layout->bucket_count;
         bucket++)
        copy_weights(store, own, bucket->offset + store->rank * bucket->share, bucket->shard_offset,
                     bucket->share);
}

static struct operation gather_of(const struct shard_store *store, const struct bucket *bucket)
{
    uint32_t precision = store->partition->sharding->precision;
    return (struct operation){OPERATION_ALL_GATHER,
                              (enum item_type)type_size(precision),
                              (char *)store->parameters + bucket->offset * type_size(precision),
                              .count = bucket->share,
                              .half_type = precision,
                              .purpose = "the gathering of the parameters"};
}

/* Nothing would overlap with them, so NCCL gets them as one launch. */
static enum status gather_buckets(const struct shard_store *store, const struct process_group *group,
                                  struct error *err)
{
    const struct layout *layout = &store->partition->layout;
    struct operation *gathers = memory_new(layout->bucket_count, sizeof *gathers);
    for (size_t i = 0; i < layout->bucket_count; i++)
        gathers[i] = gather_of(store, &layout->buckets[i]);

    uint64_t ticket = collective_start(group->collective, gathers, layout->bucket_count);
    free(gathers);
    return collective_wait(group->collective, ticket, err);
}

void pending_gather_start(struct pending_gather *gather, const struct shard_store *store,
                          struct collective *group)
{
    const struct layout *layout = &store->partition->layout;
    gather->group = group;
    gather->tickets = memory_resize(gather->tickets, layout->bucket_count * sizeof *gather->tickets);
    for (size_t i = layout->bucket_count; i-- > 0;) {
        struct operation operation = gather_of(store, &layout->buckets[i]);
        gather->last = gather->tickets[i] = collective_start(group, &operation, 1);
    }
}

static enum status await_ticket(struct pending_gather *gather, uint64_t ticket, struct error *err)
{
    if (ticket <= gather->awaited)
        return STATUS_OK;
    gather->awaited = ticket;
    return collective_wait(gather->group, ticket, err);
}

enum status pending_gather_await(struct pending_gather *gather, size_t bucket, struct error *err)
{
    return gather->tickets ? await_ticket(gather, gather->tickets[bucket], err) : STATUS_OK;
}

enum status pending_gather_finish(struct pending_gather *gather, struct error *err)
{
    return await_ticket(gather, gather->last, err);
}

void pending_gather_free(struct pending_gather *gather)
{
    free(gather->tickets);
    *gather = (struct pending_gather){0};
}

static size_t rank_in_group(const size_t *ranks, size_t old_rank)
{
    return ranks ? ranks[old_rank] : old_rank;
}

/* A holder is sent nothing: it has done the update itself, and a transfer that was cut short would tear its
 * copy. */
static void list_part(const struct shard_store *store, const size_t *ranks, size_t shard, size_t tensor,
                      struct p2p_batch *batch)
{
    const struct partition *partition = store->partition;
    struct range part = partition_part(partition, tensor, shard);
    if (part.count == 0 || partition->layout.tensors.entries[tensor].count == 0)
        return;

    size_t source = SIZE_MAX;
    for (size_t copy = 0; source == SIZE_MAX; copy++)
        source = rank_in_group(ranks, partition_holder(partition, shard, copy));
    void *memory = shard_store_parameter(store, tensor, part.first);
    size_t bytes = store->parameters ? part.count * type_size(partition->sharding->precision)
                                     : partition->sharding->tensors.entries[tensor].bytes;
    if (!partition_holds(partition, store->rank, shard)) {
        p2p_batch_receive(batch, source, memory, bytes);
        return;
    }

    copy_weights(store, shard_store_find(store, shard),
                 partition_parameter_layout(partition)->placements[tensor].offset + part.first,
                 partition_offset(partition, shard, tensor, part.first), part.count);
    for (size_t rank = 0; source == batch->rank && rank < partition->world_size; rank++)
        if (rank_in_group(ranks, rank) != SIZE_MAX && !partition_holds(partition, rank, shard))
            p2p_batch_send(batch, rank_in_group(ranks, rank), memory, bytes);
}

enum status parameters_gather_among(const struct shard_store *store, const struct process_group *group,
                                    const size_t *ranks, struct error *err)
{
    struct p2p_batch batch = {.rank = group->rank, .world_size = group->world_size};
    for (size_t shard = 0; !store->partition->cuts_parameters && shard < store->partition->shard_count;
         shard++)
        for (size_t tensor = 0; tensor < store->partition->sharding->tensors.count; tensor++)
            list_part(store, ranks, shard, tensor, &batch);
    return p2p_batch_run(&batch, group->collective, err);
}

enum status parameters_gather(const struct shard_store *store, const struct process_group *group,
                              struct error *err)
{
    if (!partition_is_sharded(store->partition))
        return STATUS_OK;
    return store->parameters ? gather_buckets(store, group, err)
                             : parameters_gather_among(store, group, NULL, err);
}
