#include "worker/zero/gathered_blocks.h"

#include "base/fault.h"
#include "base/memory.h"

#include <stdlib.h>

enum { NO_BLOCK = 0 }; /* stands for the tensors before the first */

struct slot {
    char *memory;
    const struct bucket *bucket; /* that it has, or will have once the ticket has been waited for */
    uint64_t ticket;
};

struct gathered_blocks {
    const struct shard_store *store;
    const struct layout *layout;
    uint32_t precision;
    struct collective *group;
    struct gradients *gradients;

    size_t count, current;
    struct slot slots[3]; /* for NO_BLOCK, odd blocks and even ones */
};

static size_t slot_of(size_t block)
{
    return block == NO_BLOCK ? 0 : 2 - block % 2;
}

/* NULL if there is no such block, or no tensor before the first. */
static const struct bucket *bucket_of(const struct gathered_blocks *blocks, size_t block)
{
    size_t index = blocks->count - block;
    return index < blocks->layout->bucket_count ? &blocks->layout->buckets[index] : NULL;
}

enum status gathered_blocks_create(const struct shard_store *store, struct collective *group,
                                   struct gradients *gradients, struct gathered_blocks **out,
                                   struct error *err)
{
    const struct partition *partition = store->partition;
    struct block_sizes sizes = partition_block_sizes(partition);
    struct gathered_blocks *blocks = memory_new(1, sizeof *blocks);
    *blocks = (struct gathered_blocks){store, &partition->layout, partition->sharding->precision,
                                       group, gradients,          .count = sizes.count};

    enum status status = STATUS_OK;
    for (size_t block = NO_BLOCK; status == STATUS_OK && block < COUNT_OF(blocks->slots); block++)
        if (bucket_of(blocks, block))
            status = collective_allocate(group,
                                         (block == NO_BLOCK ? sizes.before_first : sizes.largest) *
                                             type_size(blocks->precision),
                                         &blocks->slots[slot_of(block)].memory, err);
    if (status != STATUS_OK) {
        gathered_blocks_destroy(blocks);
        return status;
    }

    *out = blocks;
    return STATUS_OK;
}

void gathered_blocks_destroy(struct gathered_blocks *blocks)
{
    for (size_t i = 0; blocks && i < COUNT_OF(blocks->slots); i++)
        collective_release(blocks->group, blocks->slots[i].memory);
    free(blocks);
}

void gathered_blocks_forget(struct gathered_blocks *blocks)
{
    for (size_t i = 0; i < COUNT_OF(blocks->slots); i++)
        blocks->slots[i].bucket = NULL;
}

/* Unless it is there already, as the last two are when backward begins. */
static void start_gather(struct gathered_blocks *blocks, size_t block)
{
    const struct bucket *bucket = bucket_of(blocks, block);
    struct slot *slot = &blocks->slots[slot_of(block)];
    if (!bucket || slot->bucket == bucket)
        return;

    const struct shard_store *store = blocks->store;
    size_t size = type_size(blocks->precision);
    const float *weights = shard_store_find(store, store->rank)->arrays[STATE_WEIGHTS];
    store->device->ops->convert(
        store->device,
        vector_of(slot->memory + store->rank * bucket->share * size, bucket->share, blocks->precision),
        vector_of(weights + bucket->shard_offset, bucket->share, TROUPE_FLOAT32));

    struct operation gather = {
        OPERATION_ALL_GATHER,    (enum item_type)size,           slot->memory,
        .count = bucket->share,  .half_type = blocks->precision, .purpose = "the gathering of a block",
        .sequence_number = block};
    slot->bucket = bucket;
    slot->ticket = collective_start(blocks->group, &gather, 1);
}

static enum status await_gather(struct gathered_blocks *blocks, size_t block, struct error *err)
{
    const struct slot *slot = &blocks->slots[slot_of(block)];
    return slot->bucket ? collective_wait(blocks->group, slot->ticket, err) : STATUS_OK;
}

enum status gathered_blocks_begin(struct gathered_blocks *blocks, struct error *err)
{
    blocks->current = NO_BLOCK;
    start_gather(blocks, NO_BLOCK);
    start_gather(blocks, 1);
    return await_gather(blocks, NO_BLOCK, err);
}

static enum status step_forward(struct gathered_blocks *blocks, struct error *err)
{
    start_gather(blocks, ++blocks->current + 1);
    FAULT_POINT("block-forward");
    return await_gather(blocks, blocks->current, err);
}

static enum status step_back(struct gathered_blocks *blocks, struct error *err)
{
    struct range left = bucket_of(blocks, blocks->current--)->tensors;
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < left.count; i++)
        status = gradients_release(blocks->gradients, left.first + i, err);
    if (status != STATUS_OK)
        return status;

    start_gather(blocks, blocks->current - 1);
    FAULT_POINT("block-backward");
    return await_gather(blocks, blocks->current, err);
}

enum status gathered_blocks_move_to(struct gathered_blocks *blocks, size_t block, struct error *err)
{
    enum status status = STATUS_OK;
    while (status == STATUS_OK && blocks->current != block)
        status = (blocks->current < block ? step_forward : step_back)(blocks, err);
    return status;
}

void *gathered_blocks_parameter(const struct gathered_blocks *blocks, size_t tensor)
{
    const struct placement *placement = &blocks->layout->placements[tensor];
    size_t offset = placement->offset - blocks->layout->buckets[placement->bucket].offset;
    return blocks->slots[slot_of(blocks->count - placement->bucket)].memory +
           offset * type_size(blocks->precision);
}
