/* A copy of an operation's buffers in the memory where its back end works: on the host for Gloo and
 * shared memory when the device is a GPU, and on the device for NCCL when the caller's are on the host.
 * Either way the host waits for the device. */
#pragma once

#include "worker/collective/collective.h"

/* Zeroed but for `membership`, it is ready. Its memory grows to the largest operation. */
struct detour {
    struct membership membership;
    bool is_on_device;
    char *memory;
    size_t capacity;
};

/* Copies what the operation reads, and returns the same operation over the copy. */
enum status detour_enter(struct detour *detour, const struct operation *original, struct operation *out,
                         struct error *err);

/* Copies back what it wrote. */
enum status detour_leave(struct detour *detour, const struct operation *original, struct error *err);

void detour_free(struct detour *detour);
