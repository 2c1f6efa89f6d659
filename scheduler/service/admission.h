/* Checks a submission, stores it, makes its results folder, and hands it to the core. */
#pragma once

#include "rpc/transport/stream.h"
#include "scheduler/state/job.h"

/* Takes the submission, and ends the call with a receipt, perhaps later. A receipt with no job lists the
 * files that must be uploaded first. */
void admit(struct scheduler *scheduler, Submission *submission, struct stream *stream);
