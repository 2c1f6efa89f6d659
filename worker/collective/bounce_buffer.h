/* A bounce buffer holds a copy on the host of an operation's data, for TCP and shared memory when the device
 * is a GPU. The host waits for the device. */
#pragma once

#include "worker/collective/collective.h"

/* Zeroed but for `config`, it is ready. Its memory grows to the largest operation. */
struct bounce_buffer {
    struct group_config config;
    char *memory;
    size_t capacity;
};

/* Copies what the operation reads, and returns the same operation over the copy. */
enum status bounce_buffer_copy_in(struct bounce_buffer *bounce, const struct operation *original,
                                  struct operation *out, struct error *err);

/* Copies back what it wrote. */
void bounce_buffer_copy_out(struct bounce_buffer *bounce, const struct operation *original);

void bounce_buffer_free(struct bounce_buffer *bounce);
