/* What a working directory holds, and which of that the scheduler lacks. It learns of changes from inotify,
 * so a quiet folder costs nothing however large it is. Where the kernel gives it too few watches, it scans
 * instead, for a small share of the time. */
#pragma once

#include "base/string_map.h"
#include "base/tree.h"

#include <stdint.h>

/* Tells one version of a file from another. Zeroed, it is of none. */
struct stamp {
    mode_t mode;
    ino_t inode;
    int64_t bytes, modified, changed; /* times are Unix nanoseconds */
};

struct stamp stamp_of(const struct stat *info);
bool stamps_are_equal(const struct stamp *a, const struct stamp *b);

struct indexed_file {
    struct stamp seen;    /* here */
    struct stamp whole;   /* of the version that the scheduler has */
    struct stamp partial; /* of an unfinished one that it has */
    bool was_written;     /* here, and not by another node */
    uint64_t scan;        /* the latest that found it */

    /* While it is pending. Times are on clock_milliseconds. */
    int64_t due;          /* to be looked at; any news of it makes that now */
    int64_t next_partial; /* before which it is not sent again while it is open */
    int64_t next_try;     /* after a failure */
    bool is_restless;     /* it changed while it was being sent */
    bool was_renamed;     /* to this name, and not written since */
    int64_t shrank_at;    /* when it was first found much shorter than `whole`, in Unix nanoseconds */
};

/* Zeroed but for `root`, which it borrows, it is empty. */
struct folder_index {
    const char *root;
    struct string_map files, pending; /* of indexed_files */
    struct error unreadable;          /* what the latest scan could not read; empty if nothing */

    bool has_notifier, is_watched;
    int notifier;
    char **watched; /* folders' names, by watch */
    size_t watched_count;
    bool needs_scan;
    uint64_t scans;
    int64_t next_scan, trusts_before;
};

/* Starts afresh. What last changed before that time, in Unix nanoseconds, is taken to be with the scheduler.
 */
void index_build(struct folder_index *index, int64_t returned_before, bool watches);

/* Takes in what has happened since. Returns whether anything has. */
bool index_refresh(struct folder_index *index);

/* Looks at everything, whatever inotify says. */
void index_scan(struct folder_index *index);

/* The scheduler has that version, or with a zeroed stamp knows that it is gone. That frees the file's record,
 * and its name if that is the index's. */
void index_settle(struct folder_index *index, const char *name, struct stamp whole);

/* Whatever its date says, the scheduler has another version, or none. */
void index_unsettle(struct folder_index *index, const char *name, bool has_another);

void index_stop_watching(struct folder_index *index);
void index_free(struct folder_index *index);
