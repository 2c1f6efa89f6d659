/* Checks a submission, stores it, and hands it to the core. */
#pragma once

#include "scheduler/state/job.h"

/* Takes the submission. A receipt with no job lists the files that are missing. */
enum status admit(struct scheduler *scheduler, Submission *submission, Receipt *receipt, struct error *err);
