/* A FileEntry, from the disk and back to it. */
#pragma once

#include "base/tree.h"
#include "rpc/proto/files.pb-c.h"

#include <stdint.h>

static inline int64_t timespec_nanoseconds(struct timespec time)
{
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* Whether a file of that kind is transferred. Devices, sockets and pipes are not. */
static inline bool mode_travels(mode_t mode)
{
    return S_ISREG(mode) || S_ISDIR(mode) || S_ISLNK(mode);
}

enum { SMALL_FILE_BYTES = 4096 };

/* A small file or a link may say that earlier files are ready, as `latest` and `DONE` do. So it must not
 * arrive before them. `missing_since` is when the oldest file still missing was finished, or 0 if none is. */
static inline bool may_name_missing_file(uint64_t bytes, int64_t modified, int64_t missing_since)
{
    return missing_since != 0 && bytes <= SMALL_FILE_BYTES && modified >= missing_since;
}

/* `info` is that of `path`, where only a link is read. The caller calls message_free. */
FileEntry *entry_describe(const char *name, const char *path, const struct stat *info);

/* Whether they have the same kind, and then the same size and date or the same target. */
bool entry_matches(const FileEntry *a, const FileEntry *b);

/* Gives a file or folder its mode and date. Its owner can always read it, and change a folder. */
enum status entry_apply(const FileEntry *entry, int fd, const char *path, struct error *err);

/* Gives the name to a folder, a link, or the file that lies at `staged`. */
enum status entry_place(struct tree *tree, const FileEntry *entry, const char *staged, struct error *err);

/* Gives the name, which must be free, to a copy of that open file. */
enum status entry_place_copy(struct tree *tree, const FileEntry *entry, int from, struct error *err);

/* A folder's mode and date, once all that it holds has been placed. */
void entry_finish_folder(struct tree *tree, const FileEntry *entry);

/* Frees a map's value. */
void entry_free(void *entry);
