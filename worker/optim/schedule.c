#include "worker/optim/schedule.h"

#include <math.h>
#include <string.h>

double schedule_factor(const ScheduleSpec *schedule, int64_t steps_taken, int64_t total_steps)
{
    double step = (double)steps_taken, total = (double)total_steps, warmup = (double)schedule->warmup_steps;
    if (step < warmup)
        return step / warmup;

    double length = fmax(1, total - warmup);
    if (strcmp(schedule->name, "linear") == 0)
        return fmax(0, (total - step) / length);
    if (strcmp(schedule->name, "cosine") == 0)
        return 0.5 * (1 + cos(M_PI * (step - warmup) / length));
    return 1;
}

double schedule_base_rate(const JobSpec *job, const TrainerState *state)
{
    return state->rate_case ? state->learning_rate : job->optimizer->lr;
}
