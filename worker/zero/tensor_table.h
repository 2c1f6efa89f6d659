/* The tensors that are trained. This is all that partitioning and recovery know of a model. */
#pragma once

#include <stddef.h>

struct tensor_entry {
    const char *name;
    size_t count;
    float *data; /* with STATE_IN_BLOCKS: where the client keeps it, in device memory that never moves */
};

struct tensor_table {
    const struct tensor_entry *entries;
    size_t count;
};
