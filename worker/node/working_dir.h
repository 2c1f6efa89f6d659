/* A job's folder on this node, which its workers here share and run in. A thread of its own fills it, writes
 * back their files while they run, and writes back the rest when they are gone. Then the scheduler has
 * everything, and the folder only saves copying it all again at a restart.
 *
 *     CLOSED --open--> OPENING --> OPEN --close--> CLOSING --> CLOSED --remove--> REMOVING --> REMOVED
 *
 * Opening that fails, or is closed meanwhile, leads back to CLOSED. The agent's thread calls these. */
#pragma once

#include "worker/node/helper_thread.h"
#include "worker/node/open_files.h"
#include "worker/node/work_folder.h"

enum dir_phase { DIR_CLOSED, DIR_OPENING, DIR_OPEN, DIR_CLOSING, DIR_REMOVING, DIR_REMOVED };

struct dir_settings {
    const struct work_folder *work;
    const struct contact *contact;
    const char *node;
    int event_fd; /* an eventfd, signalled when a phase ends or there is a note */
};

struct working_dir {
    /* For the agent's thread. */
    struct working_dir *next;
    uint32_t job, attempt;
    size_t users;
    int64_t idle_since;

    char *path, *scratch;
    struct account account; /* whose they are; zeroed if the agent's */
    struct open_files open_files;
    _Atomic enum dir_phase phase;
    atomic_bool was_written; /* its workers have changed something in it */
    struct error failure;    /* of the latest opening or closing, to be read once it is CLOSED; or empty */

    /* For the directory's own thread. */
    const struct dir_settings *settings;
    struct helper_thread helper;
    struct text notes; /* for the job's log; under the helper's lock */
    FileOrigin origin;
    struct folder_index index;
    bool is_filled; /* so it may hold what the scheduler lacks */
    bool is_kept;   /* its files could be neither written back nor moved away */
    bool has_warned;
    int64_t written_back_at;
};

/* Borrows `settings`, and takes `account`. On success the caller owns *out, which is CLOSED. */
enum status working_dir_create(const struct dir_settings *settings, uint32_t job, struct account account,
                               struct working_dir **out, struct error *err);

/* NULL if its job runs as the agent does, or if `dir` is NULL. */
static inline const struct account *working_dir_account(const struct working_dir *dir)
{
    return dir && dir->account.name ? &dir->account : NULL;
}

void working_dir_open(struct working_dir *dir, uint32_t attempt, uint32_t rank);
void working_dir_close(struct working_dir *dir);
void working_dir_remove(struct working_dir *dir);

/* Appends the directory's messages for the job's log, and forgets them. */
void working_dir_take_notes(struct working_dir *dir, struct text *out);

/* In any phase. Files that have not been written back stay on the disk. */
void working_dir_destroy(struct working_dir *dir);
