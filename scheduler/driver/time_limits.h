/* `time_limit`: how long a job has run, over all its starts. It goes by the real clock, since a job runs on
 * while the scheduler is away. */
#pragma once

#include "scheduler/state/job.h"

/* Whenever the job may have started or stopped running, and when it has been restored. */
void time_limit_update(struct scheduler *scheduler, struct job *job, bool is_running);

/* A job that has reached its limit, or NULL. It gives none twice. */
const struct job *time_limits_next_overdue(struct scheduler *scheduler);
