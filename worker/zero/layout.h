/* Where the parameters lie. They form one flat buffer, cut into buckets of whole tensors, and each
 * bucket is padded and cut into equal shares, one a worker, without regard to tensors. Gradients lie
 * the same way. All sizes and offsets count floats. */
#pragma once

#include "base/numbers.h"
#include "worker/zero/tensor_table.h"

struct bucket {
    struct range tensors;
    size_t offset, share; /* it ends at offset + share * world_size */
    size_t shard_offset;  /* in a buffer that holds one share of every bucket */
};

struct placement {
    size_t bucket, offset;
    size_t extent; /* with the padding that follows it */
};

struct layout {
    struct tensor_table tensors;
    size_t world_size;
    size_t multiple; /* that every share is rounded up to, and every tensor's place in a bucket */
    struct placement *placements; /* by tensor */
    struct bucket *buckets;       /* in the order that backward completes them: the last tensors first */
    size_t bucket_count;
    size_t length, shard_length, largest_share;
};

enum bucketing {
    BUCKETS_BY_SIZE,
    BUCKETS_BY_BLOCK, /* one for each block of the model, and a last one for any tensors before the first */
};

void layout_make(struct layout *layout, struct tensor_table tensors, enum bucketing bucketing,
                 size_t world_size, size_t multiple);

/* Accepts a zeroed one. */
void layout_free(struct layout *layout);

/* What of a tensor lies in a rank's share, as its own elements. */
struct range layout_owned(const struct layout *layout, size_t tensor, size_t rank);

/* Where an element of that part lies in a buffer that holds the rank's share of every bucket. */
size_t layout_in_shard(const struct layout *layout, size_t tensor, size_t element, size_t rank);
