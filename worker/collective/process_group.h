/* A collective with this worker's place in it, and messages of any size over it. Training thread only. */
#pragma once

#include "worker/collective/collective.h"

struct process_group {
    uint64_t generation;
    size_t rank, world_size;
    struct collective *collective;
};

/* On the other ranks, replaces `bytes` with the root's. */
enum status process_group_broadcast(const struct process_group *group, size_t root, struct text *bytes,
                                    const char *purpose, struct error *err);

/* `all` has a text for each rank. The caller fills its own, and frees them all. */
enum status process_group_all_gather(const struct process_group *group, struct text *all, const char *purpose,
                                     struct error *err);

/* Point to point, and blocking. Receiving replaces `bytes`. */
enum status process_group_send(const struct process_group *group, size_t to, const struct text *bytes,
                               struct error *err);
enum status process_group_receive(const struct process_group *group, size_t from, struct text *bytes,
                                  struct error *err);

/* The same for a buffer on the host, whose size both ends know. */
enum status process_group_send_buffer(const struct process_group *group, size_t to, const void *buffer,
                                      size_t bytes, struct error *err);
enum status process_group_receive_buffer(const struct process_group *group, size_t from, void *buffer,
                                         size_t bytes, struct error *err);
