/* Large parts of a loop's replicated state, such as a callback's. Each lies in a file on the node's disk, and
 * is sent and stored a piece at a time, so no copy of it is ever in memory. The rest of the state refers to
 * each by its index. One thread at a time. */
#pragma once

#include "base/file.h"
#include "worker/collective/process_group.h"

/* State of up to this size is not worth a file. */
enum { STATE_MAX_INLINE_BYTES = 4 << 20 };

/* It owns the descriptors, of which none is of an empty file. A zeroed one is empty. */
struct state_files {
    int *descriptors;
    size_t count;
};

/* Where such files are made: the worker's scratch folder. */
const char *state_files_folder(void);

/* Opens a file there that has no name. */
enum status state_files_create(int *fd, struct error *err);

/* Adds a file, for state_files_append to fill. */
enum status state_files_add(struct state_files *files, struct error *err);
enum status state_files_append(struct state_files *files, const void *bytes, size_t size, struct error *err);

/* The caller unmaps *out. */
enum status state_files_map(const struct state_files *files, size_t index, struct mapping *out,
                            struct error *err);

/* Leaves `from` empty, and closes what `to` had. */
void state_files_move(struct state_files *to, struct state_files *from);
void state_files_close(struct state_files *files);

/* Point to point, and blocking. Receiving adds to `files`. */
enum status state_files_send(const struct state_files *files, const struct process_group *group, size_t to,
                             struct error *err);
enum status state_files_receive(struct state_files *files, const struct process_group *group, size_t from,
                                struct error *err);
