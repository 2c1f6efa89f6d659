/* The parameters that a pass reads at ZeRO stage 3. Training thread only.
 *
 * A model's tensors form blocks, which are numbered from 1, and each is a bucket. Forward goes through them
 * in order, and backward in reverse. A block is gathered as the pass comes to the one before it, into the
 * memory of the one before that. Tensors that come before the first block are gathered for the whole pass.
 *
 * Every worker goes through every block, even if it has no samples or its model passes over some. And
 * backward sends a block's gradient before it goes on. So all workers make the same collectives in the same
 * order. */
#pragma once

#include "worker/zero/shard_store.h"

struct gathered_blocks;

/* Borrows its arguments. On success the caller owns *out. */
enum status gathered_blocks_create(const struct shard_store *store, struct collective *group,
                                   struct gradients *gradients, struct gathered_blocks **out,
                                   struct error *err);

/* Accepts NULL. No operation may be using them. */
void gathered_blocks_destroy(struct gathered_blocks *blocks);

/* Before the first pass of a step or a validation: the weights may have changed. */
void gathered_blocks_forget(struct gathered_blocks *blocks);

/* Begins a forward pass, and waits for the tensors that are in no block. */
enum status gathered_blocks_begin(struct gathered_blocks *blocks, struct error *err);

/* Goes on to that block, in either direction, and waits for it. Forward must end in the last block, and
 * backward in the first. */
enum status gathered_blocks_move_to(struct gathered_blocks *blocks, size_t block, struct error *err);

/* Where a tensor lies while its block is the current one. It is memory that can be read even after a failure.
 */
void *gathered_blocks_parameter(const struct gathered_blocks *blocks, size_t tensor);
