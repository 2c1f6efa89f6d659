#include "rpc/files/sender.h"

#include "base/numbers.h"
#include "rpc/files/entry.h"
#include "rpc/proto/message.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PIECE_OVERHEAD = 1024 /* counted as bytes, so a batch has at most 1,024 files */ };

enum status outgoing_open(struct outgoing_file *file, const char *name, const char *path, struct error *err)
{
    struct stat info;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (fd < 0)
        return errno == ENOENT || errno == ENOTDIR || errno == ELOOP
                   ? STATUS_OK
                   : error_set_errno(err, STATUS_FAILED, "read %s", path);

    if (fstat(fd, &info) == 0 && S_ISREG(info.st_mode))
        *file = (struct outgoing_file){entry_describe(name, path, &info), fd};
    else
        close(fd);
    return STATUS_OK;
}

void outgoing_close(struct outgoing_file *file)
{
    if (file->entry && file->fd >= 0)
        close(file->fd);
    message_free(file->entry);
    *file = (struct outgoing_file){.fd = -1};
}

/* An upload's holes are sent as zeros, for its hash. */
static enum status open_next(struct file_sender *sender, struct error *err)
{
    sender->file = (struct outgoing_file){.fd = -1};
    enum status status = sender->next(sender->context, &sender->file, err);
    sender->is_done = !sender->file.entry;
    sender->offset = 0;
    sender->has_begun = false;

    struct stat info;
    sender->has_holes = !sender->is_done && sender->file.entry->bytes > STREAM_CHUNK_BYTES &&
                        !*sender->file.entry->sha256 && fstat(sender->file.fd, &info) == 0 &&
                        info.st_blocks * S_BLKSIZE < info.st_size;
    return status;
}

static void skip_hole(struct file_sender *sender)
{
    off_t data = lseek(sender->file.fd, (off_t)sender->offset, SEEK_DATA);
    if (data >= 0 || errno == ENXIO)
        sender->offset = size_min(data >= 0 ? (size_t)data : SIZE_MAX, sender->file.entry->bytes);
}

/* Returns why the rest cannot be read, or NULL. */
static const char *read_piece(struct file_sender *sender, FilePiece *piece)
{
    if (sender->has_holes)
        skip_hole(sender);
    size_t wanted = size_min(STREAM_CHUNK_BYTES, sender->file.entry->bytes - sender->offset);
    piece->offset = sender->offset;
    piece->data.data = wanted > 0 ? memory_resize(NULL, wanted) : NULL;

    ssize_t length = wanted > 0 ? pread(sender->file.fd, piece->data.data, wanted, (off_t)sender->offset) : 0;
    piece->data.len = length > 0 ? (size_t)length : 0;
    sender->offset += piece->data.len;
    return length < 0                  ? strerror(errno)
           : length == 0 && wanted > 0 ? "it shrank while it was being sent"
                                       : NULL;
}

static enum status add_piece(struct file_sender *sender, FileBatch *batch, size_t *bytes, struct error *err)
{
    const FileEntry *entry = sender->file.entry;
    FilePiece *piece = *APPEND(batch->pieces, batch->n_pieces) = message_create(&file_piece__descriptor);
    piece->entry = sender->has_begun ? NULL : message_copy(entry);
    sender->has_begun = true;

    const char *failure = read_piece(sender, piece);
    *bytes += piece->data.len + PIECE_OVERHEAD;
    if (failure && !sender->confirm)
        return error_set(err, STATUS_FAILED, "read %s: %s", entry->name, failure);

    piece->is_last = failure || sender->offset == entry->bytes;
    if (piece->is_last && sender->confirm && entry->kind == FILE_KIND__REGULAR)
        piece->is_withdrawn = !sender->confirm(sender->context, sender->file.fd, failure);
    if (piece->is_last)
        outgoing_close(&sender->file);
    return STATUS_OK;
}

enum status sender_read_batch(struct file_sender *sender, FileBatch **out, struct error *err)
{
    enum status status = STATUS_OK;
    FileBatch *batch = message_create(&file_batch__descriptor);
    for (size_t bytes = 0; status == STATUS_OK && !sender->is_done && bytes < STREAM_CHUNK_BYTES;)
        status = sender->file.entry ? add_piece(sender, batch, &bytes, err) : open_next(sender, err);

    *out = status == STATUS_OK && batch->n_pieces > 0 ? batch : NULL;
    if (!*out)
        message_free(batch);
    return status;
}

enum status sender_pump(struct file_sender *sender, struct stream *stream, struct error *err)
{
    enum status status = STATUS_OK;
    while (status == STATUS_OK && !sender->is_done && stream_backlog(stream) < SENDER_IN_FLIGHT) {
        FileBatch *batch;
        status = sender_read_batch(sender, &batch, err);
        if (batch)
            stream_send(stream, batch);
        message_free(batch);
    }
    return status;
}

void sender_give_up(struct file_sender *sender, const char *name)
{
    if (sender->file.entry && strcmp(sender->file.entry->name, name) == 0)
        outgoing_close(&sender->file);
}

void sender_free(struct file_sender *sender)
{
    outgoing_close(&sender->file);
}
