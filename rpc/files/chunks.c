#include "rpc/files/chunks.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "rpc/files/blobs.h"
#include "rpc/job/outputs.h"
#include "rpc/transport/stream.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void chunk_reader_add(struct chunk_reader *reader, const char *folder, const char *name)
{
    strings_add(&reader->paths, path_join(folder, name));
    strings_add(&reader->names, string_copy(name));
}

static void close_file(struct chunk_reader *reader)
{
    if (reader->is_open)
        close(reader->fd);
    reader->is_open = false;
    reader->next++;
}

enum status chunk_read(struct chunk_reader *reader, FileChunk *out, struct error *err)
{
    const char *path = reader->paths.items[reader->next];
    file_chunk__init(out);
    if (!reader->is_open) {
        reader->fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
        reader->is_open = reader->fd >= 0;
        if (!reader->is_open) {
            reader->next++;
            return errno == ENOENT && reader->skips_missing
                       ? STATUS_OK
                       : error_set_errno(err, STATUS_FAILED, "read %s", path);
        }
        reader->offset = 0;
        reader->size = reader->limits ? reader->limits[reader->next] : file_size(path);
        reader->buffer = reader->buffer ? reader->buffer : memory_resize(NULL, STREAM_CHUNK_BYTES);
    }

    ssize_t length =
        read(reader->fd, reader->buffer, size_min(STREAM_CHUNK_BYTES, reader->size - reader->offset));
    enum status status = length >= 0 ? STATUS_OK : error_set_errno(err, STATUS_FAILED, "read %s", path);
    out->name = reader->names.items[reader->next];
    out->offset = reader->offset;
    out->data = (ProtobufCBinaryData){length > 0 ? (size_t)length : 0, reader->buffer};
    reader->offset += out->data.len;
    out->last = length <= 0 || reader->offset == reader->size;
    if (out->last)
        close_file(reader);
    return status;
}

void chunk_reader_free(struct chunk_reader *reader)
{
    close_file(reader);
    strings_free(&reader->paths);
    strings_free(&reader->names);
    free(reader->limits);
    free(reader->buffer);
    *reader = (struct chunk_reader){0};
}

static enum status open_to_write(const char *path, int flags, int *fd, struct error *err)
{
    *fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666);
    if (*fd < 0 && errno == ENOENT && path_prepare(path, err) == STATUS_OK)
        *fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666);
    return *fd >= 0 ? STATUS_OK : error_set_errno(err, STATUS_FAILED, "write %s", path);
}

enum status file_append(const char *path, const void *bytes, size_t count, size_t *size, struct error *err)
{
    int fd;
    enum status status = open_to_write(path, O_APPEND, &fd, err);
    if (status != STATUS_OK)
        return status;

    off_t before = lseek(fd, 0, SEEK_END);
    status = file_write(fd, path, bytes, count, err);
    if (status != STATUS_OK && ftruncate(fd, before) != 0)
        error_prefix(err, "a write was left half done");
    *size = (size_t)before + (status == STATUS_OK ? count : 0);
    close(fd);
    return status;
}

static enum status write_part(const char *path, const char *partial, const FileChunk *chunk,
                              struct error *err)
{
    int fd;
    enum status status = open_to_write(partial, chunk->offset == 0 ? O_TRUNC : 0, &fd, err);
    if (status != STATUS_OK)
        return status;

    if (lseek(fd, 0, SEEK_END) < (off_t)chunk->offset || lseek(fd, (off_t)chunk->offset, SEEK_SET) < 0)
        status = error_set(err, STATUS_FAILED, "an earlier part of %s was not written", path);
    if (status == STATUS_OK)
        status = file_write(fd, path, chunk->data.data, chunk->data.len, err);
    if (status == STATUS_OK && chunk->last && fsync(fd) != 0)
        status = error_set_errno(err, STATUS_FAILED, "write %s", path);
    if (status == STATUS_OK && !chunk->last) /* so that the fsync has little left to wait for */
        sync_file_range(fd, (off_t)chunk->offset, (off_t)chunk->data.len, SYNC_FILE_RANGE_WRITE);
    close(fd);
    return status;
}

static enum status complete(const char *path, const char *partial, const char *sha256, struct error *err)
{
    struct digest digest;
    uint64_t bytes;
    enum status status = sha256 ? blob_hash(partial, &digest, &bytes, err) : STATUS_OK;
    if (status == STATUS_OK && sha256 && strcmp(digest.hex, sha256) != 0)
        status = error_set(err, STATUS_FAILED, "a file changed while it was being sent");
    if (status == STATUS_OK && rename(partial, path) != 0)
        status = error_set_errno(err, STATUS_FAILED, "write %s", path);
    return status;
}

enum status chunk_write(const char *folder, uint64_t sender, const FileChunk *chunk, const char *sha256,
                        struct error *err)
{
    if (!path_is_confined(chunk->name))
        return error_set(err, STATUS_INVALID, "%s is not a path inside the folder",
                         phrase_quoted(chunk->name).string);

    char *path = path_join(folder, chunk->name),
         *partial = string_format("%s.%" PRIu64 OUTPUT_PARTIAL, path, sender);
    enum status status = STATUS_OK;
    if (chunk->is_appended) {
        status = file_append(path, chunk->data.data, chunk->data.len, &(size_t){0}, err);
    } else if (chunk->offset == 0 || path_exists(partial) ||
               !path_exists(path)) { /* otherwise it has come before */
        status = write_part(path, partial, chunk, err);
        if (status == STATUS_OK && chunk->last)
            status = complete(path, partial, sha256, err);
        if (status != STATUS_OK)
            unlink(partial);
    }
    free(partial);
    free(path);
    return status;
}
