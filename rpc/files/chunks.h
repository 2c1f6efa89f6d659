/* Files as chunks, each way. */
#pragma once

#include "base/file.h"
#include "rpc/proto/scheduler.pb-c.h"

/* Zeroed but for its files, it is at the start of the first. */
struct chunk_reader {
    struct strings paths, names; /* a name for each path */
    uint64_t *limits;            /* if set, the most bytes to read of each */
    bool skips_missing;

    size_t next;
    bool is_open;
    int fd;
    uint64_t offset, size;
    uint8_t *buffer;
};

void chunk_reader_add(struct chunk_reader *reader, const char *folder, const char *name);

static inline bool chunk_reader_is_done(const struct chunk_reader *reader)
{
    return reader->next == reader->paths.count;
}

/* Reads each file as far as it reached when it was opened. The chunk is good until the next call, and has no
 * name if a missing file was skipped. */
enum status chunk_read(struct chunk_reader *reader, FileChunk *out, struct error *err);
void chunk_reader_free(struct chunk_reader *reader);

/* Stores a chunk below `folder`, and refuses a name that would leave it. Until its last chunk a file has a
 * name that ends with `sender` and OUTPUT_PARTIAL, and a failure removes it. A chunk that comes twice does no
 * harm, unless it is appended. With `sha256`, a file that has another hash is refused. */
enum status chunk_write(const char *folder, uint64_t sender, const FileChunk *chunk, const char *sha256,
                        struct error *err);

/* All or nothing, so that a full disk leaves no half line. Sets *size to the file's. */
enum status file_append(const char *path, const void *bytes, size_t count, size_t *size, struct error *err);
