/* Whether a submission can be admitted. */
#pragma once

#include "scheduler/state/job.h"

/* Everything but its files, and whether the caller may use the jobs that it names. If the job resumes another
 * by its id, this sets the step to resume from. */
enum status submission_check(struct scheduler *scheduler, Submission *submission, struct error *err);

/* Lists in the receipt the files that must be uploaded first, and marks the others as used. Any thread. */
enum status submission_check_files(const struct scheduler *scheduler, const Submission *submission,
                                   Receipt *receipt, struct error *err);

/* As submission_check, for an actor that is only asked about. */
enum status submission_check_actor(const struct scheduler *scheduler, const Submission *submission,
                                   struct error *err);
