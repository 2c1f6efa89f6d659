/* The learning rate over a job, as transformers' get_scheduler has it. */
#pragma once

#include "rpc/proto/checkpoint.pb-c.h"
#include "rpc/proto/job.pb-c.h"

/* What multiplies the rate in the step that follows `steps_taken`, so a warm-up begins at 0. */
double schedule_factor(const ScheduleSpec *schedule, int64_t steps_taken, int64_t total_steps);

/* The rate that the factor multiplies: optimizer.lr, or what a callback has set. */
double schedule_base_rate(const JobSpec *job, const TrainerState *state);
