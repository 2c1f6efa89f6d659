#include "worker/zero/partition.h"

#include "base/memory.h"
#include "worker/device/device.h"

#include <stdlib.h>
#include <string.h>

const char *sharding_array_name(const struct sharding *sharding, size_t array)
{
    static const char *const names[] = {"weights", "first_moment", "second_moment"};
    return array < STATE_FIRST_EXTRA ? names[array] : sharding->extras[array - STATE_FIRST_EXTRA].name;
}

/* Best is a node that has no copy yet, then a worker with few mirrors, then the next rank. */
static size_t choose_mirror(const struct partition *partition, const size_t *holders, size_t count,
                            const size_t *loads)
{
    size_t best = 0, least = SIZE_MAX;
    for (size_t distance = 1; distance < partition->world_size; distance++) {
        size_t rank = (holders[0] + distance) % partition->world_size, cost = loads[rank];
        for (size_t i = 0; i < count && cost != SIZE_MAX; i++) {
            if (holders[i] == rank)
                cost = SIZE_MAX;
            else if (partition->nodes[holders[i]] == partition->nodes[rank])
                cost += partition->world_size;
        }
        if (cost < least) {
            least = cost;
            best = rank;
        }
    }
    return best;
}

static void choose_holders(struct partition *partition)
{
    partition->holders = memory_new(partition->shard_count * partition->copies, sizeof *partition->holders);
    size_t *loads = memory_new(partition->world_size, sizeof *loads);
    for (size_t copy = 0; copy < partition->copies; copy++) {
        for (size_t shard = 0; shard < partition->shard_count; shard++) {
            size_t *holders = partition->holders + shard * partition->copies;
            holders[copy] = !partition_is_sharded(partition) ? copy
                            : copy == 0                      ? shard
                                                             : choose_mirror(partition, holders, copy, loads);
            loads[holders[copy]]++;
        }
    }
    free(loads);
}

static int by_falling_size(const void *left, const void *right)
{
    const struct tensor_entry *a = *(const struct tensor_entry *const *)left,
                              *b = *(const struct tensor_entry *const *)right;
    return a->count != b->count ? (a->count < b->count) - (a->count > b->count) : (a > b) - (a < b);
}

/* The largest tensor first, each to the rank that has least so far. Frozen tensors are shared out apart from
 * the others, since they have no optimizer state until they are trained. */
static void choose_owners(struct partition *partition)
{
    struct tensor_table tensors = partition->sharding->tensors;
    const struct tensor_entry **sorted = memory_new(tensors.count, sizeof(const struct tensor_entry *));
    for (size_t i = 0; i < tensors.count; i++)
        sorted[i] = &tensors.entries[i];
    qsort(sorted, tensors.count, sizeof(const struct tensor_entry *), by_falling_size);

    partition->owners = memory_new(tensors.count, sizeof *partition->owners);
    size_t *all_loads = memory_new(2 * partition->world_size, sizeof *all_loads);
    for (size_t i = 0; i < tensors.count; i++) {
        size_t *loads = all_loads + (sorted[i]->is_frozen ? partition->world_size : 0), owner = 0;
        for (size_t rank = 1; rank < partition->world_size; rank++)
            owner = loads[rank] < loads[owner] ? rank : owner;
        partition->owners[sorted[i] - tensors.entries] = owner;
        loads[owner] += sorted[i]->count;
    }
    free(all_loads);
    free(sorted);
}

/* Gives each tensor's gradient its place in its owner's shard. Returns the length of the longest. */
static size_t place_in_shards(struct partition *partition)
{
    struct tensor_table tensors = partition->layout.tensors;
    partition->offsets = memory_new(tensors.count, sizeof *partition->offsets);
    size_t *lengths = memory_new(partition->world_size, sizeof *lengths), longest = 0;
    for (size_t i = 0; i < tensors.count; i++) {
        size_t *length = &lengths[partition->owners[i]];
        partition->offsets[i] = *length;
        *length += tensors.entries[i].count;
        longest = size_max(longest, *length);
    }
    free(lengths);
    return longest;
}

static struct tensor_table list_trained(struct partition *partition)
{
    const struct sharding *sharding = partition->sharding;
    partition->trained = memory_new(sharding->tensors.count, sizeof *partition->trained);
    for (size_t i = 0; i < sharding->tensors.count; i++) {
        const struct tensor_entry *entry = &sharding->tensors.entries[i];
        bool has_gradient = !entry->is_frozen || sharding->trains_frozen;
        partition->trained[i] = (struct tensor_entry){entry->name, .count = has_gradient ? entry->count : 0,
                                                      .begins_block = entry->begins_block};
    }
    return (struct tensor_table){partition->trained, sharding->tensors.count};
}

static void choose_reduction(struct partition *partition)
{
    const struct sharding *sharding = partition->sharding;
    int stage = partition_is_sharded(partition) ? sharding->zero_stage : 0;

    /* A client that keeps its own parameters may read or clip their gradients, up to stage 1. */
    partition->reduces_to_all = stage <= (sharding->kind == STATE_IN_BLOCKS ? 1 : 0);

    /* A GPU fills one bucket while another leaves. */
    size_t in_flight = size_min(sharding->is_on_host ? 1 : 2, partition->layout.bucket_count);
    if (stage >= 2 || sharding->is_exact)
        partition->slots = in_flight;
    if (sharding->precision != TROUPE_FLOAT32 && partition->world_size > 1 && !sharding->is_exact)
        partition->comm_buffers = in_flight;
}

void partition_make(struct partition *partition, const struct sharding *sharding, size_t world_size,
                    const uint32_t *nodes)
{
    bool is_sharded = sharding->zero_stage > 0 && world_size > 1 + sharding->mirrors;
    *partition = (struct partition){
        .sharding = sharding,
        .world_size = world_size,
        .nodes = memory_new(world_size, sizeof *nodes),
        .shard_count = is_sharded ? world_size : 1,
        .copies = is_sharded ? 1 + sharding->mirrors : world_size,
        .cuts_parameters = is_sharded && sharding->zero_stage == 3 && sharding->kind == STATE_IN_ARRAYS,
    };
    if (nodes)
        memcpy(partition->nodes, nodes, world_size * sizeof *nodes);

    layout_make(&partition->layout, list_trained(partition),
                partition->cuts_parameters ? BUCKETS_BY_BLOCK : BUCKETS_BY_SIZE, world_size,
                sharding->is_exact ? SQUARES_BLOCK : 1);
    if (!is_sharded)
        layout_make(&partition->whole, partition->layout.tensors, BUCKETS_BY_SIZE, 1, 1);
    if (sharding->kind == STATE_IN_BLOCKS)
        choose_owners(partition);
    size_t longest = partition->owners ? place_in_shards(partition) : partition->layout.shard_length;
    partition->shard_length = is_sharded ? longest : partition->whole.length;
    choose_holders(partition);
    choose_reduction(partition);
}

void partition_free(struct partition *partition)
{
    layout_free(&partition->layout);
    layout_free(&partition->whole);
    free(partition->trained);
    free(partition->nodes);
    free(partition->holders);
    free(partition->owners);
    free(partition->offsets);
    *partition = (struct partition){0};
}

bool partition_holds(const struct partition *partition, size_t rank, size_t shard)
{
    for (size_t copy = 0; copy < partition->copies; copy++)
        if (partition_holder(partition, shard, copy) == rank)
            return true;
    return false;
}

static struct range whole_tensor(const struct partition *partition, size_t tensor)
{
    return (struct range){0, partition->sharding->tensors.entries[tensor].count};
}

struct range partition_owned(const struct partition *partition, size_t tensor, size_t rank)
{
    if (!partition->owners)
        return layout_owned(&partition->layout, tensor, rank);
    return partition->owners[tensor] == rank ? whole_tensor(partition, tensor) : (struct range){0, 0};
}

struct range partition_part(const struct partition *partition, size_t tensor, size_t shard)
{
    return partition_is_sharded(partition) ? partition_owned(partition, tensor, shard)
                                           : whole_tensor(partition, tensor);
}

size_t partition_offset(const struct partition *partition, size_t shard, size_t tensor, size_t element)
{
    if (!partition_is_sharded(partition))
        return partition->whole.placements[tensor].offset + element;
    return partition->owners ? partition->offsets[tensor] + element
                             : layout_in_shard(&partition->layout, tensor, element, shard);
}

bool partition_may_share_parameters(const struct partition *partition)
{
    const struct sharding *sharding = partition->sharding;
    return partition_is_sharded(partition) && partition->copies == 1 && sharding->kind == STATE_IN_ARRAYS &&
           !partition->cuts_parameters;
}

bool partition_keeps_weights_apart(const struct partition *partition, bool is_mirror)
{
    const struct sharding *sharding = partition->sharding;
    if (sharding->kind == STATE_IN_BLOCKS)
        return false;
    return sharding->precision != TROUPE_FLOAT32 || is_mirror || partition->cuts_parameters ||
           (!sharding->is_on_host && partition_is_sharded(partition));
}

struct block_sizes partition_block_sizes(const struct partition *partition)
{
    const struct layout *layout = &partition->layout;
    struct block_sizes sizes = {0};
    for (const struct bucket *bucket = layout->buckets; bucket < layout->buckets + layout->bucket_count;
         bucket++) {
        bool is_block = layout->tensors.entries[bucket->tensors.first].begins_block;
        size_t *most = is_block ? &sizes.largest : &sizes.before_first;
        *most = size_max(*most, bucket->share * layout->world_size);
        sizes.count += is_block;
    }
    return sizes;
}

/* The elements of the parameters that passes read. */
static size_t count_gathered(const struct partition *partition, bool shares_parameters)
{
    if (!partition->cuts_parameters)
        return shares_parameters ? partition->layout.shard_length : partition->layout.length;
    struct block_sizes blocks = partition_block_sizes(partition);
    return blocks.before_first + size_min(2, blocks.count) * blocks.largest;
}

size_t partition_slots(const struct partition *partition, bool overlaps)
{
    return partition->slots > 0 && overlaps && partition->world_size > 1
               ? size_min(2, partition->layout.bucket_count)
               : partition->slots;
}

struct memory_use partition_memory(const struct partition *partition, size_t rank, bool is_on_shared_memory)
{
    bool shares_parameters = is_on_shared_memory && partition_may_share_parameters(partition);
    const struct sharding *sharding = partition->sharding;
    const struct layout *layout = &partition->layout;
    size_t held = 0, mirrored = 0;
    for (size_t shard = 0; shard < partition->shard_count; shard++) {
        if (!partition_holds(partition, rank, shard))
            continue;
        for (size_t tensor = 0; tensor < sharding->tensors.count; tensor++)
            held += partition_part(partition, tensor, shard).count;
        mirrored += shard == partition_own_shard(partition, rank) ? 0 : partition->shard_length;
    }

    bool has_masters = sharding->precision != TROUPE_FLOAT32;
    size_t size = type_size(sharding->precision), bucket = layout->largest_share * layout->world_size;
    size_t apart = mirrored + (partition_keeps_weights_apart(partition, false) ? partition->shard_length : 0);
    size_t summed =
        partition->slots > 0 && !partition->reduces_to_all ? layout->shard_length : layout->length;
    return (struct memory_use){
        .parameters = size * ((has_masters ? 0 : apart) + count_gathered(partition, shares_parameters)),
        .gradients = sizeof(float) *
                         (mirrored + summed +
                          (partition_slots(partition, !is_on_shared_memory) + sharding->is_exact) * bucket) +
                     size * partition->comm_buffers * bucket,
        .optimizer = sizeof(float) * held * (sharding->moments + has_masters),
        .extras = sizeof(float) * held * sharding->extra_count,
        .checkpoint = sizeof(float) * layout->shard_length * (1 + sharding->moments + sharding->extra_count),
    };
}
