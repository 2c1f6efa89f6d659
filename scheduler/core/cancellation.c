/* Only a whole group can take a last checkpoint. So a training job that is regrouping, or held up by a stuck
 * worker, is cancelled once it has a whole group again, if it has the workers for that. */
#include "base/memory.h"
#include "scheduler/core/step.h"

static bool may_form_again(const struct core_job *job)
{
    bool has_survivor = false;
    for (size_t i = 0; i < job->worker_count; i++)
        has_survivor |= job->workers[i]->has_entered && job->workers[i]->state == WORKER_READY;
    if (!has_survivor || job->is_stopping)
        return false;

    size_t staying = job_count_staying(job);
    return job->phase == GROUP_TRAINING ? staying > job->demand.min_workers && stalls_hold_up(job)
                                        : job->phase != GROUP_FINISHING && staying >= job->demand.min_workers;
}

bool cancellation_defer(struct step *step, struct core_job *job, const char *why)
{
    if (!job->cancellation && may_form_again(job)) {
        job->cancellation = string_copy(why);
        job->progressed_at = step->now;
        job_touch(step, job);
    }
    return job->cancellation != NULL;
}

void cancellation_resume(struct step *step, struct core_job *job)
{
    if (!job->cancellation ||
        (may_form_again(job) && step->now - job->progressed_at <= job->demand.stop_timeout_ms))
        return;

    char *why = job->cancellation;
    job->cancellation = NULL;
    job_cancel(step, job, why, CORE_UNTIL_STALLED);
}
