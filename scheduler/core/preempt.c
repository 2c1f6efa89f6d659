/* Makes room for the best job that waits, at the cost of lower priorities: first elastic jobs shrink, then
 * training jobs are checkpointed and queued again. Nothing is disturbed unless that would be enough. A
 * command of fixed size and an actor have no checkpoint, and are never preempted. */
#include "base/memory.h"
#include "scheduler/core/room.h"
#include "scheduler/core/step.h"

#include <stdlib.h>

struct plot {
    const struct core *core;
    const struct core_job *job;
    struct prospect prospect;
    struct core_worker **shed; /* from elastic jobs */
    size_t shed_count;
    struct job_list victims, evicted;
};

static bool is_enough(const struct plot *plot)
{
    return tally_room(&plot->prospect.tally, plot->job->demand.strategy) >= plot->job->demand.least;
}

static bool is_in_the_way(const struct plot *plot, const struct core_worker *worker)
{
    return worker_stays(worker) && plot->job->shape->nodes[worker->node].whole > 0;
}

static int least_deserving_first(const void *a, const void *b)
{
    const struct core_job *left = *(struct core_job *const *)a, *right = *(struct core_job *const *)b;
    if (left->demand.priority != right->demand.priority)
        return left->demand.priority < right->demand.priority ? -1 : 1;
    return left->id > right->id ? -1 : 1;
}

static void find_victims(struct plot *plot)
{
    for (size_t i = 0; i < plot->core->yielding.count; i++) {
        struct core_job *other = plot->core->yielding.items[i];
        if (other->demand.priority >= plot->job->demand.priority)
            continue;
        for (size_t j = 0; j < other->worker_count; j++)
            if (!worker_stays(other->workers[j]))
                prospect_count(&plot->prospect, plot->core, other->workers[j], 1);
        if (!other->is_stopping)
            *APPEND(plot->victims.items, plot->victims.count) = other;
    }
    if (plot->victims.count > 0)
        qsort(plot->victims.items, plot->victims.count, sizeof *plot->victims.items, least_deserving_first);
}

static void plan_to_shrink(struct plot *plot, struct core_job *victim)
{
    size_t staying = job_staying(victim);
    for (size_t i = victim->worker_count; i-- > 0 && staying > victim->demand.least && !is_enough(plot);) {
        if (is_in_the_way(plot, victim->workers[i])) {
            prospect_count(&plot->prospect, plot->core, victim->workers[i], 1);
            *APPEND(plot->shed, plot->shed_count) = victim->workers[i];
            staying--;
        }
    }
}

static void plan_to_evict(struct plot *plot, struct core_job *victim)
{
    bool helps = false;
    for (size_t i = 0; victim->demand.kind == KIND_TRAINING && i < victim->worker_count; i++) {
        bool is_counted = false;
        for (size_t j = 0; j < plot->shed_count; j++)
            is_counted |= plot->shed[j] == victim->workers[i];
        if (!is_counted && is_in_the_way(plot, victim->workers[i])) {
            prospect_count(&plot->prospect, plot->core, victim->workers[i], 1);
            helps = true;
        }
    }
    if (helps)
        *APPEND(plot->evicted.items, plot->evicted.count) = victim;
}

void preempt(struct step *step)
{
    struct core_job *job = queue_first_blocked(step->core);
    if (!job)
        return;

    struct plot plot = {step->core, job, .shed = NULL};
    prospect_open(&plot.prospect, step->core, job->shape);
    find_victims(&plot);
    for (size_t i = 0; i < plot.victims.count && !is_enough(&plot); i++)
        plan_to_shrink(&plot, plot.victims.items[i]);
    for (size_t i = 0; i < plot.victims.count && !is_enough(&plot); i++)
        plan_to_evict(&plot, plot.victims.items[i]);

    bool succeeds = is_enough(&plot);
    struct guard *guard = queue_guard(step->core, job);
    step->core->needs_pass |= guard && guard->is_preempting != succeeds;
    if (guard)
        guard->is_preempting = succeeds;
    for (size_t i = 0; succeeds && i < plot.evicted.count; i++)
        job_requeue(step, plot.evicted.items[i], string_format("preempted by job %u", job->id));
    for (size_t i = 0; succeeds && i < plot.shed_count; i++)
        worker_dismiss(step, plot.shed[i], string_format("shrunk for job %u", job->id));

    prospect_close(&plot.prospect);
    free(plot.evicted.items);
    free(plot.victims.items);
    free(plot.shed);
}
