/* A bounce buffer holds a copy of an operation's data in the memory where the back end works. That is the
 * host for Gloo and shared memory when the device is a GPU, and the device for NCCL when the caller's buffers
 * are on the host. Either way the host waits for the device. */
#pragma once

#include "worker/collective/collective.h"

/* Zeroed but for `config`, it is ready. Its memory grows to the largest operation. */
struct bounce_buffer {
    struct group_config config;
    bool is_on_device;
    char *memory;
    size_t capacity;
};

/* Copies what the operation reads, and returns the same operation over the copy. */
enum status bounce_buffer_copy_in(struct bounce_buffer *bounce, const struct operation *original,
                                  struct operation *out, struct error *err);

/* Copies back what it wrote. */
enum status bounce_buffer_copy_out(struct bounce_buffer *bounce, const struct operation *original,
                                   struct error *err);

void bounce_buffer_free(struct bounce_buffer *bounce);
