/* Sends files down a stream as FileBatches, as fast as it drains. Small files share a batch. */
#pragma once

#include "rpc/proto/files.pb-c.h"
#include "rpc/transport/stream.h"

enum { SENDER_IN_FLIGHT = 4 }; /* batches that may wait in a stream */

/* The sender takes both. A regular file is read as far as its entry says. */
struct outgoing_file {
    FileEntry *entry;
    int fd; /* -1 for any other kind */
};

/* Zeroed but for the first three, it is ready. */
struct file_sender {
    /* Leaves `file->entry` NULL when there are no more. */
    enum status (*next)(void *context, struct outgoing_file *file, struct error *err);

    /* Follows each regular file, and returns whether it counts. If this is NULL, one that could not be read
     * through ends the transfer. Otherwise it gets that `failure`, or NULL. */
    bool (*confirm)(void *context, int fd, const char *failure);
    void *context;

    struct outgoing_file file;
    uint64_t offset;
    bool has_begun, has_holes, is_done;
};

/* Call it at first, and whenever the stream has drained, until `is_done`. */
enum status sender_pump(struct file_sender *sender, struct stream *stream, struct error *err);

/* The reading half of that, for a thread that has no stream. *out is NULL if there was nothing to read, or
 * after a failure. Otherwise the caller calls message_free. */
enum status sender_read_batch(struct file_sender *sender, FileBatch **out, struct error *err);

/* Sends no more of the file that is under way, if it has that name. */
void sender_give_up(struct file_sender *sender, const char *name);

void sender_free(struct file_sender *sender);

/* Opens a regular file, and describes it as it is now. If `path` is anything else, or nothing, `file->entry`
 * stays NULL. */
enum status outgoing_open(struct outgoing_file *file, const char *name, const char *path, struct error *err);
void outgoing_close(struct outgoing_file *file);
