#include "scheduler/driver/time_limits.h"

#include "base/clock.h"
#include "base/memory.h"
#include "scheduler/state/node.h"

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

/* A heartbeat follows whatever had to be sent again. */
static bool is_up_to_date(const struct link *link)
{
    return link && link->heartbeat_at;
}

/* It may have finished in time, while it could not say so. */
static bool is_known_to_run(const struct scheduler *scheduler, const struct job *job)
{
    const struct core_job *placed = core_job(&scheduler->core, job->id);
    bool has_live_worker = placed->worker_count == 0;
    for (size_t i = 0; i < placed->worker_count; i++) {
        const struct core_worker *worker = placed->workers[i];
        const struct worker *noted = job_worker(job, worker->id);
        if (worker->has_ended)
            continue;
        if (!is_up_to_date(scheduler->nodes[worker->node].link) ||
            (worker->is_member && !is_up_to_date(noted ? noted->link : NULL)))
            return false;
        has_live_worker = true;
    }
    return has_live_worker;
}

const struct job *time_limits_next_overdue(struct scheduler *scheduler)
{
    struct id_list *timed = &scheduler->timed;
    double now = clock_unix_seconds();
    for (size_t i = timed->count; i-- > 0;) {
        const struct job *job = job_find(scheduler, timed->items[i]);
        if (job && !(is_overdue(job, now) && is_known_to_run(scheduler, job)))
            continue;

        timed->items[i] = timed->items[--timed->count];
        if (job)
            return job;
    }
    return NULL;
}
