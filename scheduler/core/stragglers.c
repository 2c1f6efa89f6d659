/* Workers that stay much slower than the others, where recovery.straggler_ratio asks for their replacement.
 * One hands its shards over as in a drain, so nothing is lost. */
#include "base/memory.h"
#include "scheduler/core/capacity.h"
#include "scheduler/core/step.h"

#include <stdlib.h>

/* It must be slow in each of several periods, which together last recovery.stall_timeout, so that one long
 * pause does not count. */
enum { PERIODS = 3, STEPS_PER_PERIOD = 3 };

static void begin_period(struct step *step, struct core_job *job)
{
    job->period_began = step->now;
    for (size_t i = 0; i < job->worker_count; i++)
        job->workers[i]->earlier_work = job->workers[i]->work;
}

void stragglers_reset(struct step *step, struct core_job *job)
{
    begin_period(step, job);
    for (size_t i = 0; i < job->worker_count; i++)
        job->workers[i]->slow_periods = 0;
}

static struct work_done work_in_period(const struct core_worker *worker)
{
    const struct work_done *now = &worker->work, *then = &worker->earlier_work;
    return (struct work_done){now->steps - then->steps, now->passes - then->passes,
                              now->seconds - then->seconds};
}

static bool has_period_ended(const struct step *step, const struct core_job *job)
{
    if (step->now - job->period_began < job->demand.stall_timeout_ms / PERIODS)
        return false;
    for (size_t i = 0; i < job->worker_count; i++)
        if (job->workers[i]->is_member && work_in_period(job->workers[i]).steps < STEPS_PER_PERIOD)
            return false;
    return true;
}

/* Workers may have different numbers of passes in a step, so it must be slower both by step and by pass. */
static bool is_slower(struct work_done ours, struct work_done theirs, double ratio)
{
    return ours.seconds * (double)theirs.steps > ratio * theirs.seconds * (double)ours.steps &&
           ours.seconds * (double)theirs.passes > ratio * theirs.seconds * (double)ours.passes;
}

/* Than most of those that have work to do. The others on its node may share its trouble, and are left out. */
static bool is_slow(const struct core_worker *worker)
{
    const struct core_job *job = worker->job;
    size_t others = 0, faster = 0;
    for (size_t i = 0; worker->is_member && i < job->worker_count; i++) {
        const struct core_worker *other = job->workers[i];
        if (other->is_member && other->node != worker->node && work_in_period(other).passes > 0) {
            others++;
            faster += is_slower(work_in_period(worker), work_in_period(other), job->demand.straggler_ratio);
        }
    }
    return 2 * faster > others;
}

/* A job at its smallest size keeps the straggler, unless another node has room now. */
static void replace(struct step *step, struct core_worker *worker)
{
    struct core_job *job = worker->job;
    int64_t room = capacity_for(job) - job->shape->nodes[worker->node].free;
    if (job_count_staying(job) <= job->demand.min_workers && room <= 0)
        return;

    char *cause =
        string_format("rank %u on node %s was over %g times as slow as the others "
                      "(recovery.straggler_ratio)",
                      worker->rank, step->core->nodes[worker->node].name, job->demand.straggler_ratio);
    if (blame_node(step, worker, cause, 2 * job->demand.stall_timeout_ms))
        worker_drain(step, worker, cause);
    else
        free(cause);
}

void stragglers_tick(struct step *step, struct core_job *job)
{
    if (job->demand.straggler_ratio == 0 || job->phase != GROUP_TRAINING || !has_period_ended(step, job))
        return;

    struct core_worker *straggler = NULL;
    for (size_t i = 0; i < job->worker_count; i++) {
        struct core_worker *worker = job->workers[i];
        worker->slow_periods = is_slow(worker) ? worker->slow_periods + 1 : 0;
        straggler = worker->slow_periods >= PERIODS && worker_stays(worker) ? worker : straggler;
    }
    begin_period(step, job);
    if (straggler)
        replace(step, straggler);
}
