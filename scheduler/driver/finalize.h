/* What follows the core's decision that a job has ended. Its resources are free at once, and then:
 *
 *   1. Behind the job's queued writes, its results are completed, given the end event, and synced.
 *   2. Its end is stored. Until then the store has it as stopping, so a restart does all this again.
 *   3. Its drafts and partial files are removed.
 *   4. Its subscribers are told, and it is destroyed. Only now do clients see that it has ended. */
#pragma once

#include "scheduler/state/job.h"

/* Step 1. */
void finalize_begin(struct scheduler *scheduler, struct job *job);

/* Steps 3 and 4, as the end_handler of persistence_flush. */
void finalize_complete(struct scheduler *scheduler, struct job *job, JobUpdate *update);
