#include "worker/optim/schedule.h"

#include <math.h>
#include <string.h>

static double factor(const ScheduleSpec *schedule, double step, double total)
{
    double warmup = (double)schedule->warmup_steps;
    if (step < warmup)
        return step / warmup;

    double length = fmax(1, total - warmup);
    if (strcmp(schedule->name, "linear") == 0)
        return fmax(0, (total - step) / length);
    if (strcmp(schedule->name, "cosine") == 0)
        return 0.5 * (1 + cos(M_PI * (step - warmup) / length));
    return 1;
}

double schedule_rate(const JobSpec *job, int64_t steps_taken, int64_t total_steps)
{
    return job->optimizer->lr * factor(job->schedule, (double)steps_taken, (double)total_steps);
}
