/* The contents of a worker's shard file, from the step that copies them until the writer has stored them. One
 * thread at a time. */
#pragma once

#include "base/file.h"
#include "worker/device/device.h"

/* A zeroed one is empty. */
struct shard_image {
    char *pages; /* in memory, or else in the file */
    size_t size, capacity;
    bool is_in_file;
    int fd;
};

/* Whether one of that size lies in a file on the node's disk, if the job is short of memory. */
bool shard_image_spills(size_t size);

/* Makes room for that many bytes, in place of what it had. */
enum status shard_image_begin(struct shard_image *image, size_t size, bool may_spill, struct error *err);

/* With a `device`, the data is in its memory. */
enum status shard_image_append(struct shard_image *image, struct device *device, const void *data,
                               size_t bytes, struct error *err);

/* They begin at a page, and last until the next call of these two. A small one keeps its memory for the next.
 */
enum status shard_image_contents(struct shard_image *image, struct mapping *out, struct error *err);
void shard_image_end(struct shard_image *image);

void shard_image_free(struct shard_image *image);
