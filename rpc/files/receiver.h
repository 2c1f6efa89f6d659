/* Takes FileBatches into a staging folder, from which its owner moves whole files to their places. */
#pragma once

#include "rpc/files/blobs.h"
#include "rpc/proto/files.pb-c.h"

struct staged_file {
    FileEntry *entry;
    char *path; /* of a regular file, which has its mode and date */
};

/* Zeroed but for the first four, it is ready. */
struct file_receiver {
    const char *parent; /* of the staging folder, on the file system that the files are for; borrowed */
    bool spares_room;   /* it refuses to fill that file system up */

    /* If this is NULL, a file that cannot be written ends the transfer. Otherwise it is only left out. */
    void (*refuse)(void *context, const char *name, const char *why);
    void *context;

    struct staged_file *files; /* the whole ones, as they came */
    size_t count;
    uint64_t bytes;

    char *staging;
    uint64_t serial;
    struct staged_file current; /* no entry between files */
    int fd;
    uint64_t end; /* of what has been written */
    struct hasher *hasher;
};

/* Its contents stay staged until the receiver is freed. */
void staged_file_free(struct staged_file *file);

/* A file whose entry has a SHA-256 must match it. */
enum status receiver_take(struct file_receiver *receiver, const FileBatch *batch, struct error *err);

/* Whether so much is staged that a transfer which need not be one change should place it now. */
bool receiver_is_full(const struct file_receiver *receiver);

/* Puts the whole files on the disk. */
enum status receiver_sync(const struct file_receiver *receiver, struct error *err);

/* Forgets the whole files, once they have been moved away. */
void receiver_clear(struct file_receiver *receiver);

/* Removes whatever is still staged. */
void receiver_free(struct file_receiver *receiver);

/* Removes the staging folders that a process which died has left in `parent`. */
void receiver_sweep(const char *parent);
