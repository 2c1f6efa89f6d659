/* libdeflate is about three times as fast as zlib, which is most of a job's start-up. It needs the size
 * beforehand, so zlib reads the header that gives it. */
#include "worker/data/gzip.h"

#include "base/numbers.h"

#include <libdeflate.h>
#include <limits.h>

#define ZLIB_CONST
#include <zlib.h>

enum { ZLIB_GZIP_ONLY = 16 + MAX_WBITS };

bool gzip_detect(struct mapping file)
{
    return file.size >= 2 && file.bytes[0] == 0x1F && file.bytes[1] == 0x8B;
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

enum status gzip_unpack(struct mapping file, unsigned char *out, size_t capacity, size_t *size,
                        struct error *err)
{
    struct libdeflate_decompressor *decompressor = libdeflate_alloc_decompressor();
    if (!decompressor)
        return error_set(err, STATUS_NO_MEMORY, "out of memory");

    enum libdeflate_result result = LIBDEFLATE_SUCCESS;
    for (*size = 0; result == LIBDEFLATE_SUCCESS && gzip_detect(file);) { /* as gunzip, ignore what trails */
        size_t consumed = 0, produced = 0;
        result = libdeflate_gzip_decompress_ex(decompressor, file.bytes, file.size, out + *size,
                                               capacity - *size, &consumed, &produced);
        file.bytes += consumed;
        file.size -= consumed;
        *size += produced;
    }
    libdeflate_free_decompressor(decompressor);

    if (result == LIBDEFLATE_INSUFFICIENT_SPACE)
        return error_set(err, STATUS_INVALID,
                         "the gzip stream is truncated, corrupt, or longer than its header says");
    if (result != LIBDEFLATE_SUCCESS)
        return error_set(err, STATUS_INVALID, "the gzip stream is truncated or corrupt");
    return STATUS_OK;
}
