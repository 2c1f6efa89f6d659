/* Any set of transfers between ranks, run in an order that cannot deadlock. Each rank lists only its own, and
 * two ranks list those between them in the same order. */
#pragma once

#include "worker/collective/collective.h"

/* Zeroed but for `rank` and `world_size`, it is empty. */
struct p2p_batch {
    size_t rank, world_size;
    struct p2p_op *sends, *receives;
    size_t send_count, receive_count;
};

/* Each adds a transfer of device memory, to or from another rank. */
void p2p_batch_send(struct p2p_batch *batch, size_t to, void *buffer, size_t bytes);
void p2p_batch_receive(struct p2p_batch *batch, size_t from, void *buffer, size_t bytes);

/* Each leaves the batch empty. The first returns a ticket, as collective_start does, or 0 if it was empty. */
uint64_t p2p_batch_start(struct p2p_batch *batch, struct collective *group);
enum status p2p_batch_run(struct p2p_batch *batch, struct collective *group, struct error *err);

/* Leaves it empty, and runs nothing. */
void p2p_batch_clear(struct p2p_batch *batch);
