#include "worker/checkpoint/state_files.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "rpc/job/outputs.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { PIECE_BYTES = 1 << 20 };

const char *state_files_folder(void)
{
    const char *scratch = getenv(OUTPUT_SCRATCH_VARIABLE);
    return scratch ? scratch : path_temporary();
}

enum status state_files_create(int *fd, struct error *err)
{
    enum status status = folder_create(state_files_folder(), err);
    return status == STATUS_OK ? file_create_unnamed(state_files_folder(), fd, err) : status;
}

enum status state_files_add(struct state_files *files, struct error *err)
{
    int fd = -1;
    enum status status = state_files_create(&fd, err);
    if (status == STATUS_OK)
        *APPEND(files->descriptors, files->count) = fd;
    return status;
}

enum status state_files_append(struct state_files *files, const void *bytes, size_t size, struct error *err)
{
    enum status status =
        file_write(files->descriptors[files->count - 1], state_files_folder(), bytes, size, err);
    return status == STATUS_OK ? status : error_wrap(err, status, "a callback's state");
}

enum status state_files_map(const struct state_files *files, size_t index, struct mapping *out,
                            struct error *err)
{
    if (index >= files->count)
        return error_set(err, STATUS_INVALID, "the file of a callback's state is missing");
    return file_map_open(files->descriptors[index], "a callback's state", out, err);
}

void state_files_move(struct state_files *to, struct state_files *from)
{
    state_files_close(to);
    *to = *from;
    *from = (struct state_files){0};
}

void state_files_close(struct state_files *files)
{
    for (size_t i = 0; i < files->count; i++)
        close(files->descriptors[i]);
    free(files->descriptors);
    *files = (struct state_files){0};
}

/* Between workers, each file follows its size, and a size of 0 ends them. */

static enum status send_file(int fd, const struct process_group *group, size_t to, struct error *err)
{
    struct stat info;
    if (fstat(fd, &info) != 0)
        return error_set_errno(err, STATUS_FAILED, "read a callback's state");

    uint64_t size = (uint64_t)info.st_size;
    char *piece = memory_resize(NULL, PIECE_BYTES);
    enum status status = process_group_send_buffer(group, to, &size, sizeof size, err);
    for (size_t at = 0; status == STATUS_OK && at < size; at += PIECE_BYTES) {
        size_t count = size_min(PIECE_BYTES, size - at);
        status = pread(fd, piece, count, (off_t)at) == (ssize_t)count
                     ? process_group_send_buffer(group, to, piece, count, err)
                     : error_set_errno(err, STATUS_FAILED, "read a callback's state");
    }
    free(piece);
    return status;
}

enum status state_files_send(const struct state_files *files, const struct process_group *group, size_t to,
                             struct error *err)
{
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < files->count; i++)
        status = send_file(files->descriptors[i], group, to, err);
    return status == STATUS_OK ? process_group_send_buffer(group, to, &(uint64_t){0}, sizeof(uint64_t), err)
                               : status;
}

static enum status receive_file(struct state_files *files, size_t size, const struct process_group *group,
                                size_t from, struct error *err)
{
    char *piece = memory_resize(NULL, PIECE_BYTES);
    enum status status = state_files_add(files, err);
    for (size_t at = 0; status == STATUS_OK && at < size; at += PIECE_BYTES) {
        size_t count = size_min(PIECE_BYTES, size - at);
        status = process_group_receive_buffer(group, from, piece, count, err);
        if (status == STATUS_OK)
            status = state_files_append(files, piece, count, err);
    }
    free(piece);
    return status;
}

enum status state_files_receive(struct state_files *files, const struct process_group *group, size_t from,
                                struct error *err)
{
    uint64_t size = 0;
    enum status status;
    do {
        status = process_group_receive_buffer(group, from, &size, sizeof size, err);
        if (status == STATUS_OK && size > 0)
            status = receive_file(files, size, group, from, err);
    } while (status == STATUS_OK && size > 0);
    return status;
}
