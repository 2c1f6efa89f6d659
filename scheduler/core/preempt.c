/* Frees capacity for the best job that waits, at the cost of lower priorities: first elastic jobs shrink,
 * then training jobs are checkpointed and queued again. Nothing is disturbed unless that would be enough. A
 * command of fixed size and an actor have no checkpoint, and are never preempted. */
#include "base/memory.h"
#include "scheduler/core/capacity.h"
#include "scheduler/core/step.h"

#include <stdlib.h>

struct preemption_plan {
    const struct core *core;
    const struct core_job *job;
    struct projection projection;
    struct core_worker **removed; /* from elastic jobs */
    size_t removed_count;
    struct job_list victims, evicted;
};

static bool is_enough(const struct preemption_plan *plan)
{
    return histogram_capacity(&plan->projection.histogram, plan->job->demand.strategy) >=
           plan->job->demand.min_workers;
}

static bool is_in_the_way(const struct preemption_plan *plan, const struct core_worker *worker)
{
    return worker_stays(worker) && plan->job->shape->nodes[worker->node].total > 0;
}

static int lowest_priority_first(const void *a, const void *b)
{
    const struct core_job *left = *(struct core_job *const *)a, *right = *(struct core_job *const *)b;
    if (left->demand.priority != right->demand.priority)
        return left->demand.priority < right->demand.priority ? -1 : 1;
    return left->id > right->id ? -1 : 1;
}

static void find_victims(struct preemption_plan *plan)
{
    for (size_t i = 0; i < plan->core->preemptible.count; i++) {
        struct core_job *other = plan->core->preemptible.items[i];
        if (other->demand.priority >= plan->job->demand.priority)
            continue;
        for (size_t j = 0; j < other->worker_count; j++)
            if (!worker_stays(other->workers[j]))
                projection_count(&plan->projection, plan->core, other->workers[j], 1);
        if (!other->is_stopping)
            *APPEND(plan->victims.items, plan->victims.count) = other;
    }
    if (plan->victims.count > 0)
        qsort(plan->victims.items, plan->victims.count, sizeof *plan->victims.items, lowest_priority_first);
}

static void plan_to_shrink(struct preemption_plan *plan, struct core_job *victim)
{
    size_t staying = job_count_staying(victim);
    for (size_t i = victim->worker_count;
         i-- > 0 && staying > victim->demand.min_workers && !is_enough(plan);) {
        if (is_in_the_way(plan, victim->workers[i])) {
            projection_count(&plan->projection, plan->core, victim->workers[i], 1);
            *APPEND(plan->removed, plan->removed_count) = victim->workers[i];
            staying--;
        }
    }
}

static void plan_to_evict(struct preemption_plan *plan, struct core_job *victim)
{
    bool helps = false;
    for (size_t i = 0; victim->demand.kind == KIND_TRAINING && i < victim->worker_count; i++) {
        bool is_counted = false;
        for (size_t j = 0; j < plan->removed_count; j++)
            is_counted |= plan->removed[j] == victim->workers[i];
        if (!is_counted && is_in_the_way(plan, victim->workers[i])) {
            projection_count(&plan->projection, plan->core, victim->workers[i], 1);
            helps = true;
        }
    }
    if (helps)
        *APPEND(plan->evicted.items, plan->evicted.count) = victim;
}

void preempt(struct step *step)
{
    struct core_job *job = queue_first_blocked(step->core);
    if (!job)
        return;

    struct preemption_plan plan = {step->core, job, .removed = NULL};
    projection_open(&plan.projection, step->core, job->shape);
    find_victims(&plan);
    for (size_t i = 0; i < plan.victims.count && !is_enough(&plan); i++)
        plan_to_shrink(&plan, plan.victims.items[i]);
    for (size_t i = 0; i < plan.victims.count && !is_enough(&plan); i++)
        plan_to_evict(&plan, plan.victims.items[i]);

    bool succeeds = is_enough(&plan);
    struct reservation *reservation = queue_reserve(step->core, job);
    step->core->needs_pass |= reservation && reservation->is_preempting != succeeds;
    if (reservation)
        reservation->is_preempting = succeeds;
    for (size_t i = 0; succeeds && i < plan.evicted.count; i++)
        job_requeue(step, plan.evicted.items[i], string_format("preempted by job %u", job->id));
    for (size_t i = 0; succeeds && i < plan.removed_count; i++)
        worker_drain(step, plan.removed[i], string_format("shrunk for job %u", job->id));

    projection_close(&plan.projection);
    free(plan.evicted.items);
    free(plan.victims.items);
    free(plan.removed);
}
