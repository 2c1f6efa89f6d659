/* Memory that other processes of this user can map. It is anonymous (memfd), so none outlives a crash
 * and the size of /dev/shm does not matter. Peers open it through /proc/PID/fd. */
#pragma once

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

/* All that a peer needs. It has no padding. */
struct segment_name {
    int32_t pid, fd;
    uint64_t inode; /* tells it from whatever a later process with that id has open */
    uint64_t size;
};

/* A zeroed one is closed. */
struct segment {
    char *bytes;
    size_t size;
    int fd; /* kept open only by its creator; otherwise -1 */
};

enum status segment_create(size_t size, struct segment *out, struct segment_name *name, struct error *err);

/* STATUS_BROKEN if its creator is gone. */
enum status segment_open(const struct segment_name *name, struct segment *out, struct error *err);

/* Frees its pages, in every process that maps it. */
void segment_discard(const struct segment *segment);

void segment_close(struct segment *segment);
