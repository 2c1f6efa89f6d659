/* A node's --work folder, which only its user can enter:
 *
 *     cache/           uploads, by their SHA-256
 *     jobs/N/          a job's working directory. What else a job makes in jobs/ is never touched.
 *     marks/N          names the job's cluster, and is dated so that what changed before has been returned
 *     marks/N-W        worker W has finished, and the scheduler may not know
 *     kept/N-XXXXXX/   files/, its mark and its verdicts, of a working directory that could not be returned
 *     scratch/         whatever is under way
 *
 * Any thread may use it once it is open. */
#pragma once

#include "base/string_list.h"
#include "rpc/files/blobs.h"
#include "rpc/proto/scheduler.pb-c.h"
#include "rpc/transport/contact.h"

struct work_folder {
    char *root, *cache, *jobs, *marks, *kept, *scratch;
    char mark[80]; /* what marks hold: the version of all this, and a digest of the cluster's certificate */
    bool is_temporary;
    ActorId **finished; /* by an earlier agent's marks */
    size_t finished_count;
};

/* Locks it until we exit, and keeps what an earlier agent left. With no `path` it is the first one of this
 * user's under TMPDIR that is free, so an agent that starts again finds it. Close it even after a failure. */
enum status work_folder_open(struct work_folder *work, const char *path, const struct contact *contact,
                             struct error *err);

/* A temporary one is removed, unless it has something of a job's. */
void work_folder_close(struct work_folder *work);

/* The caller frees each. */
char *work_folder_job(const struct work_folder *work, uint32_t job);
char *work_folder_scratch(const struct work_folder *work, uint32_t job);

/* Says that all which changed before that time, in Unix nanoseconds, is with the scheduler. */
enum status work_folder_mark(const struct work_folder *work, uint32_t job, int64_t time, struct error *err);
void work_folder_mark_finished(const struct work_folder *work, const ActorId *worker, bool is_marked);

/* Moves a job's working directory to kept/, and returns where its files are then. The caller frees that.
 * `verdicts` may be NULL. It has "." with the attempt and rank, and each name that is pending: with the mode
 * of the scheduler's copy, or 0, and whether ours was cut off. */
char *work_folder_keep(const struct work_folder *work, uint32_t job, FileList *verdicts);
void work_folder_remove(const struct work_folder *work, uint32_t job);

#define WORK_KEPT_FILES "files"
#define WORK_KEPT_MARK "mark"
#define WORK_KEPT_VERDICTS "verdicts"

/* The date of the mark at `path`. False if it is not one of this cluster's. */
bool work_folder_read_mark(const struct work_folder *work, const char *path, int64_t *time);
enum status work_folder_write_mark(const struct work_folder *work, const char *path, int64_t time,
                                   struct error *err);
