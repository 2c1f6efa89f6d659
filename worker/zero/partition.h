/* How a job's training state is divided among a number of workers, and which of them mirror each shard. It is
 * arithmetic only, so every worker can work out what any other holds. */
#pragma once

#include "worker/zero/layout.h"

#include <stdbool.h>
#include <stdint.h>

enum state_kind {
    /* Parameters are one flat buffer, and each moment is a float for each of them. Shards cut through
     * tensors, so they are even. */
    STATE_IN_ARRAYS,

    /* Parameters are the client's own memory, and the optimizer has a block of state for each tensor.
     * Shards are whole tensors. */
    STATE_IN_BLOCKS,
};

/* With STATE_IN_ARRAYS, what there is for each element of a parameter. An optimizer may lack the moments. */
enum { STATE_WEIGHTS, STATE_FIRST_MOMENT, STATE_SECOND_MOMENT, STATE_FIRST_EXTRA };

/* One that is not the optimizer's, but is partitioned, mirrored and stored as the moments are. */
struct extra_array {
    char *name;             /* in checkpoints */
    bool starts_as_weights; /* and not as zeros, where no checkpoint has it */
};

/* What a job asks for, whatever its number of workers. */
struct sharding {
    struct tensor_table tensors;
    enum state_kind kind;
    size_t moments; /* with STATE_IN_ARRAYS, as are the next two */
    const struct extra_array *extras;
    size_t extra_count;
    int zero_stage;
    size_t mirrors;
    uint32_t precision; /* of the parameters. If it is 16-bit, each shard has fp32 master weights. */
    bool update_rounds; /* the update itself rounds a worker's own master weights into its parameters */
    bool is_exact;
    bool is_on_host;    /* the device is the CPU */
    bool trains_frozen; /* see tensor_entry.is_frozen, and elastic_unfreeze */
};

/* Arrays are numbered below this. */
static inline size_t sharding_array_limit(const struct sharding *sharding)
{
    return STATE_FIRST_EXTRA + sharding->extra_count;
}

static inline bool sharding_has_array(const struct sharding *sharding, size_t array)
{
    return array < STATE_FIRST_MOMENT + sharding->moments || array >= STATE_FIRST_EXTRA;
}

/* At stage 3, only a tensor's holders have its parameter, which is the first array of its block. The client
 * then gathers parameters and sums gradients itself, and tensor_entry.data serves only to start the job. */
static inline bool sharding_has_parameters_in_blocks(const struct sharding *sharding)
{
    return sharding->kind == STATE_IN_BLOCKS && sharding->zero_stage == 3;
}

/* In checkpoints. */
const char *sharding_array_name(const struct sharding *sharding, size_t array);

/* A zeroed one is empty. */
struct partition {
    const struct sharding *sharding;
    struct layout layout;
    struct layout whole;          /* see partition_parameter_layout */
    struct tensor_entry *trained; /* the layout's table, in which a tensor that has no gradient is empty */
    size_t world_size;
    uint32_t *nodes; /* by rank: a number for its node */

    /* Shard s is rank s's own, and is mirrored by others. If every worker would hold every shard, then
     * whatever the job's stage there is a single one, which all hold. */
    size_t shard_count, copies;
    size_t *holders;          /* [shard_count][copies], the owner first */
    size_t shard_length;      /* of the longest, in floats */
    size_t *owners, *offsets; /* with STATE_IN_BLOCKS, by tensor: its rank, and its place in that shard */

    /* At stage 3 with STATE_IN_ARRAYS: a worker has only the parameters of the shards that it holds, and
     * gathers the rest for each pass. */
    bool cuts_parameters;

    /* How gradients are summed: see gradients.h. */
    bool reduces_to_all; /* every worker gets the whole sum */
    size_t slots;        /* buckets in flight, if they leave in every round; see partition_slots */
    size_t comm_buffers; /* 16-bit copies of buckets in flight; with none, gradients travel as floats */
};

/* Bytes on one worker's device. */
struct memory_use {
    size_t parameters, gradients, optimizer, activations;
    size_t extras;
    size_t checkpoint; /* on the host, while one is written */
};

/* Borrows `sharding`, and copies `nodes`. With no `nodes`, all workers are on one. */
void partition_make(struct partition *partition, const struct sharding *sharding, size_t world_size,
                    const uint32_t *nodes);
void partition_free(struct partition *partition);

static inline bool partition_is_sharded(const struct partition *partition)
{
    return partition->shard_count > 1;
}

/* Where the flat parameters lie. Unless they are sharded, that is the same for any number of workers. */
static inline const struct layout *partition_parameter_layout(const struct partition *partition)
{
    return partition_is_sharded(partition) ? &partition->layout : &partition->whole;
}

/* Whether a shard of some number has the same elements in the same places under both. */
static inline bool partition_cuts_alike(const struct partition *one, const struct partition *other)
{
    return one->shard_count == other->shard_count;
}

static inline size_t partition_own_shard(const struct partition *partition, size_t rank)
{
    return partition_is_sharded(partition) ? rank : 0;
}

static inline size_t partition_holder(const struct partition *partition, size_t shard, size_t copy)
{
    return partition->holders[shard * partition->copies + copy];
}

bool partition_holds(const struct partition *partition, size_t rank, size_t shard);

/* With STATE_IN_BLOCKS: the shard that has the tensor, and whether a rank holds that. */
static inline size_t partition_shard_of(const struct partition *partition, size_t tensor)
{
    return partition_own_shard(partition, partition->owners[tensor]);
}

static inline bool partition_holds_tensor(const struct partition *partition, size_t rank, size_t tensor)
{
    return partition_holds(partition, rank, partition_shard_of(partition, tensor));
}

/* Which of a tensor's elements lie in a shard. */
struct range partition_part(const struct partition *partition, size_t tensor, size_t shard);

/* Which of them a rank writes to a checkpoint. Workers share that work even if each holds everything. */
struct range partition_owned(const struct partition *partition, size_t tensor, size_t rank);

/* Where such an element lies in an array as long as the shard. */
size_t partition_offset(const struct partition *partition, size_t shard, size_t tensor, size_t element);

/* Whether the workers of one node may keep one copy of the parameters between them. With mirrors they may
 * not: a worker that is killed in mid-update would tear it. */
bool partition_may_share_parameters(const struct partition *partition);

/* Whether a shard's weights have an array of their own, and are not simply its part of the parameters. Master
 * weights do, and those of stage 3. So do any that an aborted gather may spoil: a mirror's, and on a GPU an
 * owner's too. */
bool partition_keeps_weights_apart(const struct partition *partition, bool is_mirror);

/* With `cuts_parameters`: the elements in the largest block, and in what comes before the first. */
struct block_sizes {
    size_t count, largest, before_first;
};
struct block_sizes partition_block_sizes(const struct partition *partition);

/* A back end that works in the background sends one bucket while backward fills another. */
size_t partition_slots(const struct partition *partition, bool overlaps);

/* It leaves `activations` at 0, and cannot count blocks. With `is_on_shared_memory` nothing overlaps, and if
 * the workers may share the parameters, each is charged its part of the one copy. */
struct memory_use partition_memory(const struct partition *partition, size_t rank, bool is_on_shared_memory);
