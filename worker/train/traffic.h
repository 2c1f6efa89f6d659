/* Any set of transfers between ranks, run in an order that cannot deadlock. Each rank lists only its own, and
 * two ranks list those between them in the same order. */
#pragma once

#include "worker/collective/collective.h"

/* Zeroed but for the first two, it is empty. */
struct traffic {
    size_t rank, world_size;
    struct parcel *sends, *receives;
    size_t send_count, receive_count;
};

/* Of device memory, to or from another rank. */
void traffic_send(struct traffic *traffic, size_t to, void *buffer, size_t bytes);
void traffic_receive(struct traffic *traffic, size_t from, void *buffer, size_t bytes);

/* Leaves it empty. */
enum status traffic_run(struct traffic *traffic, struct collective *group, struct error *err);
