/* The tensors that are trained. This is all that partitioning and recovery know of a model. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct tensor_entry {
    const char *name;
    size_t count; /* of the floats in its gradient */

    /* With STATE_IN_BLOCKS: the parameter in the client's own device memory, in any type. The client may move
     * it between two calls of the engine. */
    void *data;
    size_t bytes;
    bool is_frozen; /* at the start. It has no room for a gradient unless sharding.trains_frozen is set. */

    bool begins_block; /* of the model: see gathered_blocks.h. It lasts until the next such tensor. */
};

struct tensor_table {
    const struct tensor_entry *entries;
    size_t count;
};
