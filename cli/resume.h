/* --resume: what a job goes on from. */
#pragma once

#include "worker/model/workload.h"

/* Notes it in the job. `workload` is NULL if it could not be opened whole, and `total_steps` 0 if unknown. */
enum status resume_choose(JobSpec *job, const char *from, bool runs_here, const struct workload *workload,
                          int64_t total_steps, struct error *err);
