/* What keeps a job from starting although there is room: its owner's limits, or its array's.
 *
 * An owner's small jobs may pass its large one that is over the limits, as with backfill: for as long as the
 * large one would be over them even without those that have passed it. */
#include "base/memory.h"
#include "scheduler/core/step.h"

#include <stdlib.h>

struct job_array {
    uint32_t id, running;
    size_t jobs;
};

/* Arrays */

void array_join(struct core *core, struct core_job *job)
{
    if (job->demand.max_running == 0)
        return;

    for (size_t i = core->array_count; !job->array && i-- > 0;)
        if (core->arrays[i]->id == job->demand.array)
            job->array = core->arrays[i];
    if (!job->array)
        job->array = *APPEND(core->arrays, core->array_count) = memory_new(1, sizeof *job->array);
    job->array->id = job->demand.array;
    job->array->jobs++;
}

void array_leave(struct core *core, struct core_job *job)
{
    if (!job->array || --job->array->jobs > 0)
        return;

    size_t at = 0;
    while (core->arrays[at] != job->array)
        at++;
    core->arrays[at] = core->arrays[--core->array_count];
    free(job->array);
}

void array_count_running(struct core *core, const struct core_job *job, int change)
{
    if (job->array) {
        job->array->running += (uint32_t)change;
        core->needs_pass = true;
    }
}

static bool array_is_full(const struct core_job *job)
{
    return job->array && job->array->running >= job->demand.max_running;
}

/* Owners */

static void add(struct resources *sum, struct resources each, int sign)
{
    sum->cpus += sign * each.cpus;
    sum->gpu_shares += sign * each.gpu_shares;
    sum->memory += sign * each.memory;
}

void limits_charge(struct core *core, const struct core_worker *worker, int sign)
{
    struct core_owner *owner = &core->owners[worker->job->demand.owner];
    add(&owner->held, worker_resources(worker), sign);
    if (owner->limited && worker->serial > owner->limited_since)
        add(&owner->passed, worker_resources(worker), sign);
    fair_share_update(core, owner);
}

static int64_t workers_within(int64_t limit, double held, double each)
{
    if (each == 0 || limit == CORE_NO_LIMIT)
        return CORE_NO_LIMIT;
    return (double)limit > held ? (int64_t)(((double)limit - held) / each) : 0;
}

/* How many of the job's workers the limits allow, beside what is held. */
static int64_t allowance(const struct core_owner *owner, struct resources held, const struct core_job *job)
{
    struct resources each = demand_resources(&job->demand);
    int64_t by_cpus = workers_within(owner->limits.cpus, held.cpus, each.cpus);
    int64_t by_gpus =
        workers_within(owner->limits.gpu_shares, (double)held.gpu_shares, (double)each.gpu_shares);
    return by_cpus < by_gpus ? by_cpus : by_gpus;
}

static bool is_within(const struct core_owner *owner, struct resources held, const struct core_job *job)
{
    return allowance(owner, held, job) >= job->demand.min_workers;
}

/* One that could never start holds nobody back. */
static bool waits_for_limits(const struct core_owner *owner, const struct core_job *job)
{
    return !is_within(owner, owner->held, job) && is_within(owner, (struct resources){0}, job) &&
           !array_is_full(job) && job_fits(&job->shape->total, job);
}

void limits_forget_waiting(struct core *core, const struct core_job *job)
{
    struct core_owner *owner = &core->owners[job->demand.owner];
    owner->limited = owner->limited == job ? NULL : owner->limited;
}

void limits_find_waiting(struct core *core)
{
    for (size_t i = 0; i < core->queue_count; i++) {
        struct core_job *job = core->queues[i]->first;
        struct core_owner *owner = &core->owners[job->demand.owner];
        if (owner->limited && !waits_for_limits(owner, owner->limited))
            owner->limited = NULL;
        if (waits_for_limits(owner, job) && (!owner->limited || job_outranks(core, job, owner->limited))) {
            owner->limited = job;
            owner->limited_since = core->placements;
            owner->passed = (struct resources){0};
        }
    }
}

static bool must_not_pass(const struct core *core, const struct core_job *job)
{
    const struct core_owner *owner = &core->owners[job->demand.owner];
    if (!owner->limited || !job_outranks(core, owner->limited, job))
        return false;

    struct resources earlier = owner->held;
    add(&earlier, owner->passed, -1);
    return is_within(owner, earlier, owner->limited) && allowance(owner, earlier, job) != CORE_NO_LIMIT;
}

int64_t limits_allowance(const struct core *core, const struct core_job *job)
{
    const struct core_owner *owner = &core->owners[job->demand.owner];
    return must_not_pass(core, job) ? 0 : allowance(owner, owner->held, job);
}

bool limits_let_start(const struct core *core, const struct core_job *job)
{
    return !array_is_full(job) && limits_allowance(core, job) >= job->demand.min_workers;
}

bool limits_let_take_cpus(const struct core *core, const struct core_job *job)
{
    const struct core_owner *owner = &core->owners[job->demand.owner];
    return workers_within(owner->limits.cpus, owner->held.cpus, job->demand.cpus) > 0;
}

void limits_explain(const struct core *core, const struct core_job *job, struct text *out)
{
    const struct core_owner *owner = &core->owners[job->demand.owner];
    bool lacks_cpus =
        workers_within(owner->limits.cpus, owner->held.cpus, job->demand.cpus) < job->demand.min_workers;
    if (array_is_full(job))
        text_printf(out, "its array may run %u at once", job->demand.max_running);
    else if (is_within(owner, owner->held, job))
        text_printf(out, "job %u goes first, within its owner's limits", owner->limited->id);
    else if (lacks_cpus)
        text_printf(out, "its owner holds %g of a limit of %lld CPUs", owner->held.cpus,
                    (long long)owner->limits.cpus);
    else
        text_printf(out, "its owner holds %g of a limit of %g GPUs",
                    (double)owner->held.gpu_shares / CORE_WHOLE_GPU,
                    (double)owner->limits.gpu_shares / CORE_WHOLE_GPU);
}
