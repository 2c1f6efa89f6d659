#include "rpc/files/receiver.h"

#include "base/file.h"
#include "rpc/files/entry.h"
#include "rpc/proto/message.h"
#include "rpc/transport/stream.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define STAGING_PREFIX "incoming-"

enum { FULL_FILES = 25000, FULL_BYTES = 256 << 20 };

void staged_file_free(struct staged_file *file)
{
    message_free(file->entry);
    free(file->path);
    *file = (struct staged_file){0};
}

static void drop_current(struct file_receiver *receiver)
{
    if (receiver->current.path) {
        close(receiver->fd);
        unlink(receiver->current.path);
    }
    staged_file_free(&receiver->current);
    hasher_destroy(receiver->hasher);
    receiver->hasher = NULL;
}

static enum status make_staging(struct file_receiver *receiver, struct error *err)
{
    char *staging = path_join(receiver->parent, STAGING_PREFIX "XXXXXX");
    if (folder_create(receiver->parent, err) == STATUS_OK && mkdtemp(staging)) {
        receiver->staging = staging;
        return STATUS_OK;
    }
    free(staging);
    return error_set_errno(err, STATUS_FAILED, "write in %s", receiver->parent);
}

/* The staged name begins with the real one, to help anyone who looks in the folder. */
static enum status begin_file(struct file_receiver *receiver, const FileEntry *entry, struct error *err)
{
    receiver->current.entry = message_copy(entry);
    if (!path_is_confined(entry->name) || entry->kind > FILE_KIND__REMOVED)
        return error_set(err, STATUS_INVALID, "%s is not a path inside the folder",
                         format_quoted(entry->name).string);
    if (entry->kind != FILE_KIND__REGULAR)
        return STATUS_OK;
    if (!receiver->staging && make_staging(receiver, err) != STATUS_OK)
        return STATUS_FAILED;

    char *path =
        string_format("%s/%.64s.%" PRIu64, receiver->staging, basename(entry->name), receiver->serial++);
    receiver->fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (receiver->fd < 0) {
        free(path);
        return error_set_errno(err, STATUS_FAILED, "write %s", entry->name);
    }
    receiver->current.path = path;
    receiver->end = 0;
    receiver->hasher = *entry->sha256 ? hasher_create() : NULL;
    return STATUS_OK;
}

static enum status write_piece(struct file_receiver *receiver, const FilePiece *piece, struct error *err)
{
    const char *name = receiver->current.entry->name;
    if (piece->offset != receiver->end && lseek(receiver->fd, (off_t)piece->offset, SEEK_SET) < 0)
        return error_set_errno(err, STATUS_FAILED, "write %s", name);

    enum status status = file_write(receiver->fd, name, piece->data.data, piece->data.len, err);
    if (receiver->hasher)
        hasher_add(receiver->hasher, piece->data.data, piece->data.len);
    if (!piece->is_last) /* so that the sync has little left to wait for */
        sync_file_range(receiver->fd, (off_t)piece->offset, (off_t)piece->data.len, SYNC_FILE_RANGE_WRITE);
    receiver->end = piece->offset + piece->data.len;
    return status;
}

static enum status end_file(struct file_receiver *receiver, struct error *err)
{
    const FileEntry *entry = receiver->current.entry;
    if (receiver->hasher && strcmp(hasher_finish(receiver->hasher).hex, entry->sha256) != 0)
        return error_set(err, STATUS_FAILED, "%s changed while it was being sent", entry->name);
    if (receiver->end != entry->bytes && ftruncate(receiver->fd, (off_t)entry->bytes) != 0)
        return error_set_errno(err, STATUS_FAILED, "write %s", entry->name);
    if (entry_apply(entry, receiver->fd, entry->name, err) != STATUS_OK)
        return STATUS_FAILED;

    int fd = receiver->fd;
    receiver->fd = -1;
    return close(fd) == 0 ? STATUS_OK : error_set_errno(err, STATUS_FAILED, "write %s", entry->name);
}

static enum status take_piece(struct file_receiver *receiver, const FilePiece *piece, bool is_short_of_room,
                              struct error *err)
{
    if (piece->entry || piece->is_withdrawn)
        drop_current(receiver);
    if (piece->is_withdrawn || (!piece->entry && !receiver->current.entry)) /* the rest of a refused one */
        return STATUS_OK;

    enum status status = piece->entry ? begin_file(receiver, piece->entry, err) : STATUS_OK;
    if (status == STATUS_OK && receiver->current.path && piece->data.len > 0)
        status = is_short_of_room ? error_set(err, STATUS_FAILED, "write %s: %s",
                                              receiver->current.entry->name, strerror(ENOSPC))
                                  : write_piece(receiver, piece, err);
    if (status == STATUS_OK && receiver->current.path && piece->is_last)
        status = end_file(receiver, err);
    if (status != STATUS_OK || !piece->is_last)
        return status;

    receiver->bytes += receiver->current.entry->bytes;
    *APPEND(receiver->files, receiver->count) = receiver->current;
    receiver->current = (struct staged_file){0};
    drop_current(receiver);
    return STATUS_OK;
}

enum status receiver_take(struct file_receiver *receiver, const FileBatch *batch, struct error *err)
{
    enum status status = STATUS_OK;
    bool is_short = receiver->spares_room && disk_free_bytes(receiver->parent) < STREAM_CHUNK_BYTES;
    for (size_t i = 0; status == STATUS_OK && i < batch->n_pieces; i++) {
        status = take_piece(receiver, batch->pieces[i], is_short, err);
        if (status == STATUS_FAILED && receiver->refuse) {
            receiver->refuse(receiver->context, receiver->current.entry->name, err->message);
            drop_current(receiver);
            is_short = is_short && disk_free_bytes(receiver->parent) < STREAM_CHUNK_BYTES;
            status = STATUS_OK;
        }
    }
    return status;
}

bool receiver_is_full(const struct file_receiver *receiver)
{
    return receiver->count >= FULL_FILES || receiver->bytes >= FULL_BYTES;
}

enum status receiver_sync(const struct file_receiver *receiver, struct error *err)
{
    struct strings paths = {0};
    for (size_t i = 0; i < receiver->count; i++)
        if (receiver->files[i].path)
            *APPEND(paths.items, paths.count) = receiver->files[i].path;
    enum status status = paths_sync(&paths, err);
    free(paths.items);
    return status;
}

void receiver_clear(struct file_receiver *receiver)
{
    for (size_t i = 0; i < receiver->count; i++)
        staged_file_free(&receiver->files[i]);
    free(receiver->files);
    receiver->files = NULL;
    receiver->count = receiver->bytes = 0;
}

void receiver_free(struct file_receiver *receiver)
{
    drop_current(receiver);
    receiver_clear(receiver);
    if (receiver->staging)
        path_remove(receiver->staging);
    free(receiver->staging);
    receiver->staging = NULL;
}

void receiver_sweep(const char *parent)
{
    folder_remove_matching(parent, STAGING_PREFIX "*");
}
