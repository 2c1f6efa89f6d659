#include "scheduler/driver/time_limits.h"

#include "base/clock.h"
#include "base/memory.h"

void time_limit_update(struct scheduler *scheduler, struct job *job, bool is_running)
{
    if (is_running && job->running_since == 0) {
        job->running_since = clock_unix_seconds();
    } else if (!is_running && job->running_since > 0) {
        job->ran_for += clock_unix_seconds() - job->running_since;
        job->running_since = 0;
    }

    if (is_running && job->submission->spec->time_limit > 0 && !job->is_timed) {
        *APPEND(scheduler->timed.items, scheduler->timed.count) = job->id;
        job->is_timed = true;
    }
}

static bool is_overdue(const struct job *job, double now)
{
    return job->running_since > 0 &&
           (job->ran_for + now - job->running_since) * 1e3 >= (double)job->submission->spec->time_limit;
}

const struct job *time_limits_next_overdue(struct scheduler *scheduler)
{
    struct id_list *timed = &scheduler->timed;
    double now = clock_unix_seconds();
    for (size_t i = timed->count; i-- > 0;) {
        const struct job *job = job_find(scheduler, timed->items[i]);
        if (job && !is_overdue(job, now))
            continue;

        timed->items[i] = timed->items[--timed->count];
        if (job)
            return job;
    }
    return NULL;
}
