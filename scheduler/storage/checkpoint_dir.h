/* Where a job's checkpoints lie, and how the job gets that folder to itself. Every checkpoint there is the
 * job's own, or one that it resumes from. Any thread. */
#pragma once

#include "base/error.h"
#include "base/text.h"
#include "rpc/proto/scheduler.pb-c.h"

#include <stdbool.h>

/* Borrows both. */
struct checkpoint_dir {
    const Submission *submission;
    const char *results; /* the job's folder */
};

/* The caller frees each path. */
char *checkpoints_folder(const struct checkpoint_dir *job);
char *
checkpoints_saved_weights(const struct checkpoint_dir *job); /* the folder of those that callbacks saved */

bool checkpoint_is_whole(const char *path);

/* Refuses a checkpoint.dir that holds another run's checkpoints. If the job resumes another by its id,
 * `resumed` is that job's results folder, and this sets the step to resume from. */
enum status checkpoints_admit(JobSpec *spec, const char *resumed, struct error *err);

/* A command keeps the checkpoints that it resumes in its results, because only its program settles
 * checkpoint.dir. It needs none unless the resumed job `has_trained`. */
enum status checkpoints_admit_command(JobSpec *spec, const char *resumed, bool has_trained,
                                      struct error *err);

/* As its program attaches, gives it checkpoint.dir, with those checkpoints. `submission` is the one that it
 * will have, whose step to resume from this may set. This may copy them. */
enum status checkpoints_attach(Submission *submission, const char *results, int *lock, struct error *err);

/* Gives the job checkpoint.dir to itself until the caller closes *lock, which is -1 if there is none. */
enum status checkpoints_claim(const Submission *submission, bool is_new, int *lock, struct error *err);
enum status checkpoints_check_claim(const Submission *submission, struct error *err);
struct short_string checkpoints_claim_of(const Submission *submission); /* empty without a checkpoint.dir */

/* Keeps another `troupe run` from using checkpoints/ in these results as its checkpoint.dir. Returns a
 * descriptor that the caller closes, or -1. */
int checkpoints_lock_results(const char *results);

/* Notes a new job's checkpoint.dir in its results, for whoever resumes it by its id. */
enum status checkpoints_note_dir(const struct checkpoint_dir *job, struct error *err);

/* Notes an ended job's last checkpoint, so that a later job's in the same folder are not taken for its own.
 */
void checkpoints_note_last(const struct checkpoint_dir *job);

/* Gives a new job the checkpoints of the job whose results folder is `resumed`. This may copy them. */
enum status checkpoints_inherit(const struct checkpoint_dir *job, const char *resumed, struct error *err);

/* Whether the job continues an earlier start, which any checkpoint.dir still belongs to. */
bool checkpoints_are_own(const Submission *submission);
