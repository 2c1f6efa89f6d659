/* A node's --work folder:
 *
 *     cache/           uploads, by their SHA-256
 *     jobs/N/          a job's working directory. What else a job makes in jobs/ is never touched.
 *     marks/N          names the job's cluster; changes before its time have been written back
 *     marks/N-W        worker W has finished, and the scheduler may not know
 *     kept/N-XXXXXX/   a working directory that was not written back: files/, mark and pending list
 *     scratch/N/       a job's temporary files
 *     homes/OWNER/     for an owner who has no account here
 *
 * Only the agent's user can enter it, until a job runs as another. Then others can pass through to what is
 * theirs. Any thread may use it once it is open, and these functions have the agent's rights in any. */
#pragma once

#include "base/account.h"
#include "base/string_list.h"
#include "rpc/files/blobs.h"
#include "rpc/proto/scheduler.pb-c.h"
#include "rpc/transport/contact.h"

struct work_folder {
    char *root, *cache, *jobs, *marks, *kept, *scratch, *homes;
    char mark[80]; /* a mark's contents: the layout's version, and a digest of the certificate */
    bool is_temporary;
    ActorId **finished; /* the workers that an earlier agent marked as finished */
    size_t finished_count;
};

/* Locks the folder until we exit, and moves the working directories of an earlier agent to kept/. With no
 * `path` it is this user's first free folder under TMPDIR, so an agent that restarts finds it again. Close it
 * even after a failure. */
enum status work_folder_open(struct work_folder *work, const char *path, const struct contact *contact,
                             struct error *err);

/* A temporary folder is removed, unless it holds a job's files. */
void work_folder_close(struct work_folder *work);

/* The caller frees each. */
char *work_folder_job(const struct work_folder *work, uint32_t job);
char *work_folder_scratch(const struct work_folder *work, uint32_t job);

void work_folder_let_users_in(const struct work_folder *work);

/* Creates the job's two folders, for that account or with NULL for the agent. */
enum status work_folder_prepare(const struct work_folder *work, uint32_t job, const struct account *account,
                                struct error *err);

/* Records that every change before that time, in Unix nanoseconds, is with the scheduler. */
enum status work_folder_mark(const struct work_folder *work, uint32_t job, int64_t time, struct error *err);
void work_folder_mark_finished(const struct work_folder *work, const ActorId *worker, bool is_marked);

/* Moves a job's working directory to kept/, and returns the new path of its files, which the caller frees.
 * `pending` is from pending_list_create, or NULL. */
char *work_folder_keep(const struct work_folder *work, uint32_t job, FileList *pending);
void work_folder_remove(const struct work_folder *work, uint32_t job);

#define WORK_KEPT_FILES "files"
#define WORK_KEPT_MARK "mark"
#define WORK_KEPT_PENDING "verdicts" /* the name that earlier agents wrote */

/* The time of the mark at `path`. False if it is not one of this cluster's. */
bool work_folder_read_mark(const struct work_folder *work, const char *path, int64_t *time);
enum status work_folder_write_mark(const struct work_folder *work, const char *path, int64_t time,
                                   struct error *err);
