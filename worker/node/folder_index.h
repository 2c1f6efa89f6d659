/* An index of a working directory's files, and of which the scheduler lacks: the pending ones. It learns of
 * changes from inotify, so an idle folder costs nothing however large it is. If the kernel gives it too few
 * watches it polls instead, for a small share of the time. */
#pragma once

#include "base/string_map.h"
#include "base/tree.h"

#include <stdint.h>

/* Tells one version of a file from another. A zeroed one means that there is no file. */
struct file_version {
    mode_t mode;
    ino_t inode;
    int64_t bytes, modified, changed; /* times are Unix nanoseconds */
};

struct file_version file_version_of(const struct stat *info);
bool file_versions_are_equal(const struct file_version *a, const struct file_version *b);

struct indexed_file {
    struct file_version local;          /* on this node */
    struct file_version stored;         /* the finished version that the scheduler has */
    struct file_version stored_partial; /* an unfinished version that the scheduler has */
    bool was_written;                   /* on this node, and not on another */
    uint64_t scan;                      /* the latest scan that found it */

    /* While it is pending. Times are on clock_milliseconds. */
    int64_t due;          /* when to check it again; any event makes that now */
    int64_t next_partial; /* until then it is not sent again while it is open */
    int64_t next_try;     /* after a failure */
    bool is_volatile;     /* it changed while it was being sent */
    bool was_renamed;     /* to this name, and not written since */
    int64_t shrank_at;    /* when first found much shorter than `stored`; Unix nanoseconds */
};

/* Zeroed but for `root`, which it borrows, it is empty. */
struct folder_index {
    const char *root;
    struct string_map files, pending; /* struct indexed_file, by name */
    struct error unreadable;          /* what the latest scan could not read; empty if nothing */

    bool has_notifier, is_watched;
    int notifier;
    char **watched; /* folders' names, by watch */
    size_t watched_count;
    bool needs_scan;
    uint64_t scans;
    int64_t next_scan, stored_before;
};

/* Builds the index from scratch. A file that last changed before `stored_before`, in Unix nanoseconds, is
 * taken to be with the scheduler. */
void index_build(struct folder_index *index, int64_t stored_before, bool watches);

/* Applies the changes since the last call. Returns whether there were any. */
bool index_refresh(struct folder_index *index);

/* Scans the whole folder, whatever inotify says. */
void index_scan(struct folder_index *index);

/* Records that the scheduler has that version. A zeroed version says that the scheduler knows of the file's
 * removal, which frees the file's record and the index's copy of its name. */
void index_mark_stored(struct folder_index *index, const char *name, struct file_version stored);

/* Makes the file pending whatever its time says: the scheduler has another version, or none. */
void index_mark_pending(struct folder_index *index, const char *name, bool has_another);

void index_stop_watching(struct folder_index *index);
void index_free(struct folder_index *index);
