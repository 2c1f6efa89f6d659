/* Which files of a working directory its processes have not finished writing.
 *
 * /proc shows which are open for writing. But a program that is stopped, or fails, closes its files too, so
 * the agent reports each signal and each death, and a file that was closed at about that time is classified
 * by these rules:
 * - It is finished if it got its name by a rename, or if the job went on to finish another file.
 * - It was cut off if it is much shorter than its last finished version, or if its writing ended with the
 *   signal. Any thread may call these. */
#pragma once

#include "worker/node/folder_index.h"

#include <pthread.h>
#include <stdatomic.h>

enum file_state {
    FILE_FINISHED,
    FILE_IN_DOUBT,   /* for a moment, until we know how its writer ended */
    FILE_APPENDED,   /* a log, which is good at any length */
    FILE_OPENED,     /* opened recently, and probably finished soon */
    FILE_UNFINISHED, /* open for a long time, or cut off */
};

struct open_files {
    pthread_mutex_t lock;
    char *prefix; /* the directory's real path, with a slash */
    pid_t *supervisors;
    size_t supervisor_count;
    struct string_map files;
    atomic_bool has_ended_early; /* the latest worker to end was stopped, or failed */

    /* Unix nanoseconds. */
    int64_t scanned_at, signalled_at;
    int64_t latest_finish;               /* the latest change to a file that was not seen open */
    int64_t failure_from, failure_until; /* when a file may have been cut off between scans */
};

void open_files_init(struct open_files *open_files);
void open_files_free(struct open_files *open_files);

/* Forgets everything. The directory exists. */
void open_files_reset(struct open_files *open_files, const char *directory);

/* Adds a supervisor whose descendants work in the directory. */
void open_files_add_supervisor(struct open_files *open_files, pid_t supervisor);

/* Scans /proc for open files, and returns the time of the scan. A file that changed later may be open without
 * our knowing. */
int64_t open_files_scan(struct open_files *open_files);

/* Call it just before sending a signal that may end the workers. */
void open_files_note_signal(struct open_files *open_files);

/* A worker's process has ended with that exit code, as a shell gives it. */
void open_files_note_end(struct open_files *open_files, pid_t pid, int exit_code, bool was_signalled);

/* Call it before classifying the index's pending files. */
void open_files_note_changes(struct open_files *open_files, const struct folder_index *index);

/* Records that an earlier agent classified the file as cut off. */
void open_files_note_cut_off(struct open_files *open_files, const char *name);

/* Classifies the version `now`, as of the latest scan. `are_all_gone` says that no process is left. */
enum file_state open_files_classify(struct open_files *open_files, const char *name,
                                    struct indexed_file *file, const struct file_version *now,
                                    bool are_all_gone);
