/* The learning rate over a job, as transformers' get_scheduler has it. */
#pragma once

#include "rpc/proto/job.pb-c.h"

/* What multiplies the rate in the step that follows `steps_taken`, so a warm-up begins at 0. */
double schedule_factor(const ScheduleSpec *schedule, int64_t steps_taken, int64_t total_steps);
