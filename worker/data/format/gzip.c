/* libdeflate is about three times as fast as zlib, which is most of a job's start-up. It cannot stop early,
 * so zlib serves for a look at the start. */
#include "worker/data/format/gzip.h"

#include "base/memory.h"
#include "base/numbers.h"

#include <libdeflate.h>
#include <limits.h>
#include <string.h>
#include <sys/mman.h>

#define ZLIB_CONST
#include <zlib.h>

enum { ZLIB_GZIP_ONLY = 16 + MAX_WBITS };

bool gzip_detect(struct mapping file)
{
    return mapping_begins_with(file, "\x1F\x8B\x08", 3);
}

size_t gzip_peek(struct mapping file, unsigned char *out, size_t capacity)
{
    z_stream stream = {.next_in = file.bytes, .avail_in = (uInt)size_min(file.size, UINT_MAX)};
    stream.next_out = out;
    stream.avail_out = (uInt)capacity;
    if (inflateInit2(&stream, ZLIB_GZIP_ONLY) != Z_OK)
        return 0;

    while (inflate(&stream, Z_SYNC_FLUSH) == Z_STREAM_END && stream.avail_out > 0)
        inflateReset(&stream);
    inflateEnd(&stream);
    return capacity - stream.avail_out;
}

/* The last four bytes give the size of the last member, which is nearly always the only one. */
static size_t likely_size(struct mapping file)
{
    enum { MAX_RATIO = 1032 }; /* of deflate */
    uint32_t size = 0;
    if (file.size >= sizeof size)
        memcpy(&size, file.bytes + file.size - sizeof size, sizeof size);
    return size_max(file.size, size_min(size, file.size * MAX_RATIO));
}

static enum status resize(struct mapping *pages, size_t size, struct error *err)
{
    void *moved = mremap((void *)pages->bytes, pages->size, size, MREMAP_MAYMOVE);
    if (moved == MAP_FAILED)
        return error_set_errno(err, STATUS_NO_MEMORY, "allocate %zu bytes", size);
    *pages = (struct mapping){moved, size};
    return STATUS_OK;
}

/* Grows `pages` whenever a member does not fit. */
static enum status unpack_members(struct libdeflate_decompressor *decompressor, struct mapping file,
                                  size_t limit, struct mapping *pages, struct error *err)
{
    enum status status = STATUS_OK;
    size_t size = 0;
    while (status == STATUS_OK && gzip_detect(file)) {
        size_t consumed = 0, produced = 0;
        enum libdeflate_result result =
            libdeflate_gzip_decompress_ex(decompressor, file.bytes, file.size, (void *)(pages->bytes + size),
                                          pages->size - size, &consumed, &produced);
        if (result == LIBDEFLATE_SUCCESS) {
            file = (struct mapping){file.bytes + consumed, file.size - consumed};
            size += produced;
            while (file.size > 0 && *file.bytes == 0) /* padding, as on a tape */
                file = (struct mapping){file.bytes + 1, file.size - 1};
        } else if (result != LIBDEFLATE_INSUFFICIENT_SPACE) {
            status = error_set(err, STATUS_INVALID, "the gzip stream is truncated or corrupt");
        } else if (pages->size < limit) {
            status = resize(pages, size_min(4 * pages->size, limit), err);
        } else {
            status = error_set(err, STATUS_INVALID,
                               "would unpack to more than the limit of %s; gunzip it, so that it is mapped",
                               format_bytes(limit).string);
        }
    }
    if (status == STATUS_OK && file.size > 0)
        return error_set(err, STATUS_INVALID, "the gzip stream is followed by %zu bytes that are not gzip",
                         file.size);
    if (status == STATUS_OK && size == 0)
        return error_set(err, STATUS_INVALID, "the gzip stream is empty");
    return status == STATUS_OK ? resize(pages, size, err) : status;
}

enum status gzip_unpack(struct mapping file, size_t limit, struct mapping *out, struct error *err)
{
    void *pages;
    size_t size = size_min(likely_size(file), limit);
    enum status status = pages_map(size, &pages, err);
    if (status != STATUS_OK)
        return status;

    *out = (struct mapping){pages, size};
    struct libdeflate_decompressor *decompressor = memory_require(libdeflate_alloc_decompressor());
    status = unpack_members(decompressor, file, limit, out, err);
    libdeflate_free_decompressor(decompressor);
    if (status != STATUS_OK)
        file_unmap(out);
    return status;
}
