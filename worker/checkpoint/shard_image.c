#include "worker/checkpoint/shard_image.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "worker/checkpoint/state_files.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SMALL_BYTES = 16 << 20 };

bool shard_image_spills(size_t size)
{
    return size > SMALL_BYTES;
}

enum status shard_image_begin(struct shard_image *image, size_t size, bool may_spill, struct error *err)
{
    image->size = 0;
    if (!image->is_in_file && size <= image->capacity)
        return STATUS_OK;

    shard_image_free(image);
    if (may_spill && shard_image_spills(size)) {
        enum status status = state_files_create(&image->fd, err);
        image->is_in_file = status == STATUS_OK;
        return status;
    }

    void *pages = NULL;
    enum status status = pages_map(size, &pages, err);
    image->pages = pages;
    image->capacity = status == STATUS_OK ? size : 0;
    return status;
}

static enum status append_to_file(int fd, struct device *device, const char *data, size_t bytes,
                                  struct error *err)
{
    if (!device || device->ops->is_host)
        return file_write(fd, state_files_folder(), data, bytes, err);

    char *piece = memory_resize(NULL, DEVICE_CHUNK_BYTES);
    enum status status = STATUS_OK;
    for (size_t at = 0; status == STATUS_OK && at < bytes; at += DEVICE_CHUNK_BYTES) {
        size_t count = size_min(DEVICE_CHUNK_BYTES, bytes - at);
        status = device->ops->download(device, piece, data + at, count, err);
        if (status == STATUS_OK)
            status = append_to_file(fd, NULL, piece, count, err);
    }
    free(piece);
    return status;
}

enum status shard_image_append(struct shard_image *image, struct device *device, const void *data,
                               size_t bytes, struct error *err)
{
    size_t at = image->size;
    image->size += bytes;
    if (bytes == 0)
        return STATUS_OK;
    if (image->is_in_file)
        return append_to_file(image->fd, device, data, bytes, err);
    if (device)
        return device->ops->download(device, image->pages + at, data, bytes, err);
    memcpy(image->pages + at, data, bytes);
    return STATUS_OK;
}

enum status shard_image_contents(struct shard_image *image, struct mapping *out, struct error *err)
{
    *out = (struct mapping){(const void *)image->pages, image->size};
    if (!image->is_in_file)
        return STATUS_OK;

    enum status status = file_map_open(image->fd, "the copy of a checkpoint", out, err);
    image->pages = (char *)out->bytes;
    image->capacity = out->size;
    return status;
}

void shard_image_end(struct shard_image *image)
{
    enum { MAX_KEPT_BYTES = 64 << 20 };
    if (image->is_in_file || image->capacity > MAX_KEPT_BYTES)
        shard_image_free(image);
}

void shard_image_free(struct shard_image *image)
{
    pages_unmap(image->pages, image->capacity);
    if (image->is_in_file)
        close(image->fd);
    *image = (struct shard_image){0};
}
