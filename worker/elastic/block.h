/* A block is one tensor's optimizer state, in the client's own memory: named arrays, and a few bytes that
 * describe them. It may be empty, and may change its form from step to step. Training thread only. */
#pragma once

#include "worker/checkpoint/checkpoint.h"
#include "worker/collective/p2p_batch.h"
#include "worker/collective/process_group.h"

struct block_array {
    const char *name;
    const void *data;
    size_t bytes;
    bool is_on_host; /* `data` is the host's memory, and not the device's */
};

struct block {
    ProtobufCBinaryData description;
    const struct block_array *arrays;
    size_t array_count;
};

struct block_ops {
    /* The block is borrowed until the next `get`, and its arrays' data until the engine returns. */
    enum status (*get)(void *context, size_t tensor, struct block *out, struct error *err);

    /* Replaces the tensor's block with a copy of this one. An array may arrive on the host, though it was
     * the device's: all do from a checkpoint, and some if the device is short of memory. */
    enum status (*put)(void *context, size_t tensor, const struct block *block, struct error *err);

    /* Frees the tensor's block, if there is one. */
    void (*drop)(void *context, size_t tensor);
};

/* A block that has been received or read. A zeroed one is empty. */
struct block_copy {
    struct block block;
    BlockHeader *header;
    struct block_array *arrays;
    struct text *on_host; /* by array */
    struct device_arena on_device;
};

/* It and block_receive move what is on the host at once, and add the rest to the batch. */
enum status block_send(const struct block *block, const struct process_group *group, size_t to,
                       struct p2p_batch *batch, struct error *err);

/* Whatever these two return, the caller calls block_copy_free. What is read borrows from the checkpoint. */
enum status block_receive(const struct process_group *group, size_t from, struct device *device,
                          struct p2p_batch *batch, struct block_copy *out, struct error *err);
enum status block_read(const struct checkpoint *checkpoint, const char *tensor, struct block_copy *out,
                       struct error *err);
void block_copy_free(struct block_copy *copy);

/* Puts an array before the others of a block that has been read. */
void block_copy_prepend(struct block_copy *copy, struct block_array array);

/* Appends the BlockHeader. */
void block_pack_header(const struct block *block, struct text *out);

/* What a shard's file calls a block's header, and one of its arrays. The caller frees each. */
char *block_header_name(const char *tensor);
char *block_array_name(const char *tensor, size_t index);
