/* What follows the core's decision that a job has ended. */
#pragma once

#include "scheduler/state/job.h"

/* Completes its results, before its end is stored. */
void finalize_begin(struct scheduler *scheduler, struct job *job);

/* An end_handler: removes what the job has left, tells its subscribers, and destroys it. */
void finalize_complete(struct scheduler *scheduler, struct job *job, JobNews *news);
