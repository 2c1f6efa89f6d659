#include "worker/zero/layout.h"

#include "base/memory.h"

#include <stdlib.h>

/* Enough buckets for their travel to overlap with backward, and for stage 2 to hold few at a time. */
enum { BUCKETS_WANTED = 8, MAX_BUCKET_TARGET = 6 << 20 };

/* Vector units and GPUs want aligned starts. Small things go unpadded, so that tiny models still
 * spread over the workers. */
static size_t align(size_t offset, size_t count)
{
    return count >= 4096 ? round_up(offset, 32) : offset;
}

static void add_bucket(struct layout *layout, struct range tensors, size_t count)
{
    size_t offset = align(layout->length, count), end = offset;
    for (size_t i = tensors.first; i < tensors.first + tensors.count; i++) {
        size_t length = layout->tensors.entries[i].count;
        size_t start = align(offset + round_up(end - offset, layout->multiple), length);
        layout->placements[i] = (struct placement){.bucket = layout->bucket_count, .offset = start};
        end = start + length;
    }

    size_t share = round_up(divide_up(end - offset, layout->world_size), layout->multiple);
    struct bucket *bucket = APPEND(layout->buckets, layout->bucket_count);
    *bucket = (struct bucket){tensors, offset, align(share, share), align(layout->shard_length, share)};
    layout->length = offset + bucket->share * layout->world_size;
    layout->shard_length = bucket->shard_offset + bucket->share;
    layout->largest_share = size_max(layout->largest_share, bucket->share);

    end = layout->length;
    for (size_t i = tensors.first + tensors.count; i-- > tensors.first; end = layout->placements[i].offset)
        layout->placements[i].extent = end - layout->placements[i].offset;
}

/* Whether a bucket that has `count` elements, from that tensor on, takes no earlier one. */
static bool is_full(struct tensor_table tensors, enum bucketing bucketing, size_t first, size_t count,
                    size_t target)
{
    if (first == 0)
        return true;
    return bucketing == BUCKETS_BY_BLOCK
               ? tensors.entries[first].begins_block
               : count >= size_max(1, target) && tensors.entries[first - 1].count > 0;
}

void layout_make(struct layout *layout, struct tensor_table tensors, enum bucketing bucketing,
                 size_t world_size, size_t multiple)
{
    *layout = (struct layout){.tensors = tensors, .world_size = world_size, .multiple = multiple};
    layout->placements = memory_new(tensors.count, sizeof *layout->placements);

    size_t total = 0;
    for (size_t i = 0; i < tensors.count; i++)
        total += tensors.entries[i].count;
    size_t target = size_min(total / BUCKETS_WANTED, MAX_BUCKET_TARGET);
    for (size_t end = tensors.count; end > 0;) {
        size_t first = end, count = 0;
        do
            count += tensors.entries[--first].count;
        while (!is_full(tensors, bucketing, first, count, target));
        add_bucket(layout, (struct range){first, end - first}, count);
        end = first;
    }
}

void layout_free(struct layout *layout)
{
    free(layout->placements);
    free(layout->buckets);
    *layout = (struct layout){0};
}

struct range layout_owned(const struct layout *layout, size_t tensor, size_t rank)
{
    const struct placement *placement = &layout->placements[tensor];
    const struct bucket *bucket = &layout->buckets[placement->bucket];
    struct range both =
        range_overlap((struct range){placement->offset, layout->tensors.entries[tensor].count},
                      (struct range){bucket->offset + rank * bucket->share, bucket->share});
    return (struct range){both.first - placement->offset, both.count};
}

size_t layout_in_shard(const struct layout *layout, size_t tensor, size_t element, size_t rank)
{
    const struct placement *placement = &layout->placements[tensor];
    const struct bucket *bucket = &layout->buckets[placement->bucket];
    return bucket->shard_offset + (placement->offset + element - bucket->offset - rank * bucket->share);
}
