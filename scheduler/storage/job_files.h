/* What a job has written in its working directories, as the scheduler keeps it in the job's results.
 *
 * files/ has the one whole copy of each name, and is what a node is given when the job starts there again. If
 * several nodes write one name in the same attempt, the one with the lowest rank has it. Any other
 * copy, and any that is unfinished, goes to files-by-node/NODE/. A list file remembers who wrote each name,
 * and which were removed.
 *
 * Any thread, but one at a time for a job. */
#pragma once

#include "base/string_map.h"
#include "base/tree.h"
#include "rpc/files/receiver.h"

/* Zeroed but for `results`, the folder, which it borrows, it is ready. */
struct job_files {
    const char *results;
    bool is_loaded;
    struct string_map records; /* FileEntries */
    char *first_conflict;      /* a name that two nodes wrote */
};

/* Moves in what a node has returned, and syncs it. From an origin that is not current, everything
 * counts as unfinished. */
enum status job_files_commit(struct job_files *files, const FileOrigin *origin, bool is_current,
                             const struct file_receiver *receiver, struct error *err);

/* Adds what a working directory should hold to `out`, whose values entry_free frees. */
enum status job_files_list(struct job_files *files, FileEntry *const *uploads, size_t upload_count,
                           struct string_map *out, struct error *err);

/* Whether an attempt after that one has written any. */
bool job_files_have_later(struct job_files *files, uint32_t attempt);

/* Once the job has ended, an unfinished file is better than none: it gets its name if that is free. */
enum status job_files_finish(struct job_files *files, FileEntry *const *uploads, size_t upload_count,
                             struct error *err);

/* Gives a new job the files of the earlier one whose folder is `results`. If the user has changed an upload
 * since then, the new upload wins over whatever the earlier job made of the old one. */
enum status job_files_inherit(struct job_files *files, const char *results, FileEntry *const *uploads,
                              size_t upload_count, struct error *err);

void job_files_free(struct job_files *files);
