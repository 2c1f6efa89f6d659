/* Checks a submission, stores it, makes its results folder, and hands it to the core. */
#pragma once

#include "rpc/transport/stream.h"
#include "scheduler/state/job.h"

/* Takes the submission, and ends the call with a receipt, perhaps later. A receipt with no job lists the
 * files that must be uploaded first. */
void admit(struct scheduler *scheduler, Submission *submission, struct stream *stream);

/* The same without a call, for a job that has no files and resumes none by its id. */
enum status admit_at_once(struct scheduler *scheduler, Submission *submission, uint32_t *job,
                          struct error *err);
