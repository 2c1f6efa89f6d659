#include "rpc/files/chunks.h"

#include "base/memory.h"
#include "rpc/job/outputs.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static char *partial_path(const char *folder, uint64_t sender, const FileChunk *chunk)
{
    return string_format("%s/%s.%" PRIu64 OUTPUT_PARTIAL, folder, chunk->name, sender);
}

bool chunk_is_stale(const char *folder, uint64_t sender, const FileChunk *chunk)
{
    char *partial = partial_path(folder, sender, chunk);
    bool is_stale = chunk->offset > 0 && !path_exists(partial);
    free(partial);
    return is_stale;
}

static enum status write_part(const char *path, const char *partial, const FileChunk *chunk,
                              struct error *err)
{
    enum status status = path_prepare(partial, err);
    int fd =
        open(partial, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | (chunk->offset == 0 ? O_TRUNC : 0), 0666);
    if (fd < 0)
        return status != STATUS_OK ? STATUS_FAILED : error_set_errno(err, STATUS_FAILED, "write %s", partial);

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

enum status chunk_write(const char *folder, uint64_t sender, const FileChunk *chunk, struct error *err)
{
    if (!path_is_confined(chunk->name))
        return error_set(err, STATUS_INVALID, "%s is not a path inside the folder",
                         format_quoted(chunk->name).string);

    char *path = path_join(folder, chunk->name), *partial = partial_path(folder, sender, chunk);
    enum status status = STATUS_OK;
    if (chunk->is_appended) {
        status = file_append(path, chunk->data.data, chunk->data.len, &(size_t){0}, err);
    } else if (!chunk_is_stale(folder, sender, chunk) || !path_exists(path)) { /* or it has come before */
        status = write_part(path, partial, chunk, err);
        if (status == STATUS_OK && chunk->last && rename(partial, path) != 0)
            status = error_set_errno(err, STATUS_FAILED, "write %s", path);
        if (status != STATUS_OK)
            unlink(partial);
    }
    free(partial);
    free(path);
    return status;
}
