/* Which files of a working directory its processes have not finished writing.
 *
 * /proc shows which are open for writing. But a program that is stopped, or fails, closes its files too, so
 * the agent tells of each signal and each death, and we weigh the evidence for a file that was closed about
 * then:
 * - It is whole if it got its name by a rename, or if the job went on to finish another file.
 * - It was cut off if it is much shorter than its last whole copy, or if its writing ended with the signal.
 * Any thread may call these. */
#pragma once

#include "worker/node/folder_index.h"

#include <pthread.h>
#include <stdatomic.h>

enum file_state {
    FILE_FINISHED,
    FILE_IN_DOUBT,   /* for a moment, until we know how its writer ended */
    FILE_APPENDED,   /* a log, which is good at any length */
    FILE_OPENED,     /* lately, and will probably soon be finished */
    FILE_UNFINISHED, /* open for a long time, or cut off */
};

struct open_files {
    pthread_mutex_t lock;
    char *prefix; /* the directory's real path, with a slash */
    pid_t *keepers;
    size_t keeper_count;
    struct string_map files;
    atomic_bool has_ended_early; /* the latest worker to end was stopped, or failed */

    /* Unix nanoseconds. */
    int64_t looked_at, signalled_at;
    int64_t latest_finish;               /* of a file that we do not know to have been open */
    int64_t failure_from, failure_until; /* when a file may have been cut off unseen */
};

void open_files_init(struct open_files *open_files);
void open_files_free(struct open_files *open_files);

/* Forgets everything. The directory exists. */
void open_files_reset(struct open_files *open_files, const char *directory);

/* That keeper's descendants work there. */
void open_files_add_keeper(struct open_files *open_files, pid_t supervisor);

/* Returns the time from which a file that changes may have been opened unseen. */
int64_t open_files_look(struct open_files *open_files);

/* Just before a signal that may end them is sent. */
void open_files_note_signal(struct open_files *open_files);

/* A worker's process has ended with that exit code, as a shell gives it. */
void open_files_note_end(struct open_files *open_files, pid_t pid, int exit_code, bool was_signalled);

/* Before the index's pending files are judged. */
void open_files_note_changes(struct open_files *open_files, const struct folder_index *index);

/* An earlier agent has judged it so. */
void open_files_note_cut_off(struct open_files *open_files, const char *name);

/* Judges the version `now`, as of the latest look, or with `are_all_gone` once no process is left. */
enum file_state open_files_judge(struct open_files *open_files, const char *name, struct indexed_file *file,
                                 const struct stamp *now, bool are_all_gone);
