#include "worker/elastic/replica.h"

#include "rpc/proto/message.h"

#include <stdlib.h>

static void free_gradients(struct replica *replica)
{
    gathered_blocks_destroy(replica->blocks);
    replica->blocks = NULL;
    gradients_destroy(replica->gradients);
    replica->gradients = NULL;
    shard_store_free_gradients(&replica->store);
}

/* Parameters and gradients may lie in the collective's memory, so that is freed last. */
static void replica_destroy(struct replica *replica)
{
    collective_retire(replica->group.collective);
    free_gradients(replica);
    shard_store_free(&replica->store);
    collective_destroy(replica->group.collective);
    partition_free(&replica->partition);
    free(replica);
}

static void free_inactive(struct replicas *replicas, bool keeps_current)
{
    size_t kept = 0;
    for (size_t i = 0; i < replicas->count; i++) {
        struct replica *replica = replicas->items[i];
        if (replica == replicas->active || (keeps_current && replica->is_current))
            replicas->items[kept++] = replica;
        else
            replica_destroy(replica);
    }
    replicas->count = kept;
}

struct replica *replicas_add(struct replicas *replicas, const struct process_group *group,
                             const struct sharding *sharding, const uint32_t *nodes, struct device *device)
{
    free_inactive(replicas, true);
    for (size_t i = 0; i < replicas->count; i++)
        free_gradients(replicas->items[i]);

    struct replica *replica = *APPEND(replicas->items, replicas->count) = memory_new(1, sizeof *replica);
    replica->group = *group;
    partition_make(&replica->partition, sharding, group->world_size, nodes);
    replica->store = (struct shard_store){&replica->partition, group->rank, .device = device};
    return replica;
}

static enum status explain(enum status status, const char *what, const char *advice, struct error *err)
{
    if (status == STATUS_NO_MEMORY)
        error_advise(err, "%s", advice);
    return error_wrap(err, status, "%s", what);
}

static enum status allocate_state(struct replica *replica, const struct shard_store *old, struct error *err)
{
    struct shard_store *store = &replica->store;
    enum status status = shard_store_allocate_parameters(store, old, replica->group.collective, err);
    if (status != STATUS_OK)
        return explain(status, "the parameters", "more workers with trainer.zero_stage: 3 would help", err);

    status = shard_store_allocate_shards(store, old, err);
    if (status != STATUS_OK)
        return explain(status, "the optimizer's state",
                       "more workers with trainer.zero_stage: 1 or 2 would help", err);
    return STATUS_OK;
}

enum status replica_allocate_gradients(struct replica *replica, struct error *err)
{
    if (replica->gradients || sharding_has_parameters_in_blocks(replica->partition.sharding))
        return STATUS_OK;

    struct shard_store *store = &replica->store;
    enum status status = gradients_create(&replica->partition, store->rank, store->device,
                                          replica->group.collective, &replica->gradients, err);
    if (status == STATUS_OK)
        status = shard_store_allocate_gradients(store, err);
    if (status != STATUS_OK)
        return explain(status, "the gradients", "more workers with trainer.zero_stage: 2 would help", err);

    if (replica->partition.cuts_parameters)
        status = gathered_blocks_create(store, replica->group.collective, replica->gradients,
                                        &replica->blocks, err);
    return status == STATUS_OK ? status
                               : explain(status, "the gathered blocks", "smaller blocks would help", err);
}

static enum status make_room(struct replicas *replicas, const struct replica *replica, struct error *err)
{
    struct device *device = replica->store.device;
    struct memory_use wanted = partition_memory(&replica->partition, replica->group.rank, false);
    device->ops->trim(device);
    if (device->ops->has_room(device, wanted.parameters + wanted.optimizer + wanted.extras))
        return STATUS_OK;

    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < replicas->count; i++)
        status = shard_store_park(&replicas->items[i]->store, err);
    return status;
}

enum status replicas_allocate(struct replicas *replicas, struct replica *replica, const struct replica *old,
                              struct error *err)
{
    bool is_alone = replicas->count == 1;
    enum status status =
        is_alone || replica->partition.sharding->is_on_host ? STATUS_OK : make_room(replicas, replica, err);
    if (status == STATUS_OK)
        status = allocate_state(replica, old ? &old->store : NULL, err);
    return status == STATUS_OK && is_alone ? replica_allocate_gradients(replica, err) : status;
}

enum status replica_reallocate(struct replica *replica, struct error *err)
{
    free_gradients(replica);
    shard_store_free(&replica->store);

    struct partition old = replica->partition;
    partition_make(&replica->partition, old.sharding, old.world_size, old.nodes);
    partition_free(&old);
    enum status status = allocate_state(replica, NULL, err);
    return status == STATUS_OK ? replica_allocate_gradients(replica, err) : status;
}

const struct replica *replicas_find(const struct replicas *replicas, uint64_t generation)
{
    for (size_t i = 0; i < replicas->count; i++)
        if (replicas->items[i]->is_current && replicas->items[i]->group.generation == generation)
            return replicas->items[i];
    return NULL;
}

void replicas_describe(const struct replicas *replicas, Endpoint *endpoint)
{
    for (size_t i = 0; i < replicas->count; i++) {
        const struct replica *replica = replicas->items[i];
        if (!replica->is_current)
            continue;

        HeldShards *held = *MESSAGE_APPEND(endpoint, held) = message_create(&held_shards__descriptor);
        held->generation = replica->group.generation;
        held->rank = (uint32_t)replica->group.rank;
        for (size_t rank = 0; rank < replica->group.world_size; rank++)
            *APPEND(held->nodes, held->n_nodes) = replica->partition.nodes[rank];
    }
}

void replicas_invalidate(struct replicas *replicas)
{
    for (size_t i = 0; i < replicas->count; i++)
        replicas->items[i]->is_current = false;
}

void replicas_free_inactive(struct replicas *replicas)
{
    free_inactive(replicas, false);
}

void replicas_free(struct replicas *replicas)
{
    replicas->active = NULL;
    replicas_free_inactive(replicas);
    free(replicas->items);
    *replicas = (struct replicas){0};
}
