/* Saves jobs in the store, and restores jobs and nodes from it after a restart. */
#pragma once

#include "scheduler/state/job.h"

/* Has the next persistence_flush save the job. */
void persistence_mark(struct scheduler *scheduler, struct job *job);

/* Gets a job whose end is now in the store, and takes the update that was stored. */
typedef void end_handler(struct scheduler *scheduler, struct job *job, JobUpdate *update);

/* Saves the marked jobs in one transaction. If that fails they stay marked, and scheduler->store_failure says
 * why. */
void persistence_flush(struct scheduler *scheduler, end_handler *on_end);

enum status persistence_restore(struct scheduler *scheduler, struct error *err);
