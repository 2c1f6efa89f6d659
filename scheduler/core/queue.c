/* Which job is placed next: first those that have lost workers that they need, then the queue by priority,
 * owners' fair shares and age, then elastic jobs that would like more. */
#include "base/memory.h"
#include "scheduler/core/capacity.h"
#include "scheduler/core/step.h"

#include <stdlib.h>

static bool wants_the_same(const struct core_job *a, const struct core_job *b)
{
    return a->shape == b->shape && a->demand.min_workers == b->demand.min_workers &&
           a->demand.strategy == b->demand.strategy && a->demand.priority == b->demand.priority &&
           a->demand.owner == b->demand.owner && a->array == b->array;
}

void queue_add(struct core *core, struct core_job *job)
{
    for (size_t i = 0; !job->queue && i < core->queue_count; i++)
        if (wants_the_same(core->queues[i]->first, job))
            job->queue = core->queues[i];
    if (!job->queue)
        job->queue = *APPEND(core->queues, core->queue_count) = memory_new(1, sizeof *job->queue);

    /* A new job goes last, and one that has run before goes near the front. */
    struct queue *queue = job->queue;
    job->after = queue->last && queue->last->id < job->id ? NULL : queue->first;
    while (job->after && job->after->id < job->id)
        job->after = job->after->after;
    job->before = job->after ? job->after->before : queue->last;
    *(job->before ? &job->before->after : &queue->first) = job;
    *(job->after ? &job->after->before : &queue->last) = job;
    core->needs_pass = true;
}

static void drop_reservation(struct reservation **slot)
{
    if (*slot)
        projection_close(&(*slot)->projection);
    free(*slot);
    *slot = NULL;
}

void queue_remove(struct core *core, struct core_job *job)
{
    struct queue *queue = job->queue;
    *(job->before ? &job->before->after : &queue->first) = job->after;
    *(job->after ? &job->after->before : &queue->last) = job->before;
    job->queue = NULL;
    job->before = job->after = NULL;
    limits_forget_waiting(core, job);
    for (size_t i = 0; i < CORE_RESERVATIONS; i++)
        if (core->reservations[i] && core->reservations[i]->job == job)
            drop_reservation(&core->reservations[i]);
    core->needs_pass = true;
    if (queue->first)
        return;

    size_t at = 0;
    while (core->queues[at] != queue)
        at++;
    core->queues[at] = core->queues[--core->queue_count];
    free(queue);
}

/* One that could not run even on an empty cluster holds nobody back. */
static bool could_start(const struct core *core, const struct core_job *job)
{
    return job_fits(&job->shape->total, job) && limits_let_start(core, job);
}

static bool is_blocked(const struct core *core, const struct core_job *job)
{
    return !job_fits(&job->shape->free, job) && could_start(core, job);
}

struct core_job *queue_first_blocked(const struct core *core)
{
    struct core_job *best = NULL;
    for (size_t i = 0; i < core->queue_count; i++)
        if (is_blocked(core, core->queues[i]->first) &&
            (!best || job_outranks(core, core->queues[i]->first, best)))
            best = core->queues[i]->first;
    return best;
}

/* NULL if all the reservations are for better jobs. */
struct reservation *queue_reserve(struct core *core, struct core_job *job)
{
    struct reservation **worst = &core->reservations[0];
    for (struct reservation **slot = core->reservations; slot < core->reservations + CORE_RESERVATIONS;
         slot++) {
        if (*slot && (*slot)->job == job)
            return *slot;
        if (*slot && !could_start(core, (*slot)->job))
            drop_reservation(slot);
        if (*worst && (!*slot || job_outranks(core, (*worst)->job, (*slot)->job)))
            worst = slot;
    }
    if (*worst && job_outranks(core, (*worst)->job, job))
        return NULL;

    drop_reservation(worst);
    struct reservation *reservation = *worst = memory_new(1, sizeof *reservation);
    reservation->job = job;
    reservation->since = core->placements;
    reservation->exclusive_until = core->accounted_at + CORE_EXCLUSIVE_MS;
    projection_open(&reservation->projection, core, job->shape);
    return reservation;
}

/* Without this, owners of small jobs would get up to a third more than their share, by backfill. */
static bool is_unfair_to_pass(const struct reservation *reservation, const struct core_job *job)
{
    const struct demand *waiting = &reservation->job->demand, *passing = &job->demand;
    return reservation->exclusive_until && passing->owner != waiting->owner &&
           passing->priority == waiting->priority && !passing->gpus == !waiting->gpus;
}

void reservations_tick(struct step *step)
{
    for (size_t i = 0; i < CORE_RESERVATIONS; i++) {
        struct reservation *reservation = step->core->reservations[i];
        if (reservation && reservation->exclusive_until && step->now >= reservation->exclusive_until) {
            reservation->exclusive_until = 0;
            step->core->needs_pass = true;
        }
    }
}

bool reservation_holds_back(const struct core *core, const struct reservation *reservation,
                            const struct core_job *job)
{
    bool takes_any = job->demand.cpus > 0 || job->demand.gpus > 0 || job->demand.memory > 0;
    return reservation && takes_any && job_outranks(core, reservation->job, job) &&
           limits_let_start(core, reservation->job) &&
           (reservation->is_preempting || is_unfair_to_pass(reservation, job) ||
            job_fits(&reservation->projection.histogram, reservation->job));
}

/* `holds_back` is by reservation, and from before the job had its workers, which change its owner's load. */
static bool takes_reserved_capacity(const struct core *core, const bool *holds_back,
                                    const struct core_job *job)
{
    for (size_t i = 0; i < CORE_RESERVATIONS; i++)
        for (size_t j = 0; holds_back[i] && j < job->worker_count; j++)
            if (core->reservations[i]->job->shape->nodes[job->workers[j]->node].total > 0)
                return true;
    return false;
}

/* How many more workers the job may have now. */
static int64_t room_for(const struct core *core, const struct core_job *job)
{
    int64_t capacity = capacity_for(job), allowance = limits_allowance(core, job);
    return capacity < allowance ? capacity : allowance;
}

int64_t core_count_room(struct core *core, const struct demand *demand)
{
    if (demand->group)
        return group_count_room(core, demand);

    struct core_job newest = {.id = UINT32_MAX, .demand = *demand};
    core_owner(core, demand->owner);
    newest.shape = shape_acquire(core, &newest);
    int64_t room = room_for(core, &newest);
    shape_release(core, newest.shape);
    return room;
}

/* Whether a queued job would fit, on that node among others, but for backfill. */
static bool is_reserved(struct core *core, uint32_t node, int64_t priority)
{
    struct core_job *blocked = queue_first_blocked(core);
    const struct reservation *reservation = blocked ? queue_reserve(core, blocked) : NULL;
    return reservation && blocked->demand.priority >= priority && blocked->shape->nodes[node].total > 0 &&
           (reservation->is_preempting || job_fits(&reservation->projection.histogram, blocked));
}

bool queue_lets_take_cpus(struct core *core, const struct core_worker *worker)
{
    const struct core_job *job = worker->job;
    if (worker->seat)
        return worker->seat->free_cpus >= job->demand.cpus;

    const struct core_node *node = &core->nodes[worker->node];
    return !node->drain && node->free_cpus >= job->demand.cpus && limits_let_take_cpus(core, job) &&
           !is_reserved(core, worker->node, job->demand.priority);
}

static bool try_to_place(struct step *step, struct core_job *job)
{
    struct core *core = step->core;
    for (size_t i = 0; i < CORE_RESERVATIONS; i++)
        if (reservation_holds_back(core, core->reservations[i], job) &&
            core->reservations[i]->job->shape == job->shape)
            return false;
    for (size_t i = 0; i < core->queue_count; i++)
        if (job_outranks(core, core->queues[i]->first, job) && is_blocked(core, core->queues[i]->first))
            queue_reserve(core, core->queues[i]->first);

    bool holds_back[CORE_RESERVATIONS];
    for (size_t i = 0; i < CORE_RESERVATIONS; i++)
        holds_back[i] = reservation_holds_back(core, core->reservations[i], job);
    int64_t room = room_for(core, job);
    capacity_claim(core, job, room < job->target ? (uint32_t)room : job->target);
    if (takes_reserved_capacity(core, holds_back, job)) {
        while (job->worker_count > 0)
            capacity_release(core, job->workers[job->worker_count - 1]);
        return false;
    }

    queue_remove(core, job);
    job_launch(step, job, 0);
    return true;
}

static struct core_job *first_fitting(struct core *core)
{
    limits_find_waiting(core);
    struct core_job *best = NULL;
    for (size_t i = 0; i < core->queue_count; i++) {
        struct core_job *job = core->queues[i]->first;
        if (job->queue->held_back_in_pass != core->passes && job_fits(&job->shape->free, job) &&
            limits_let_start(core, job) && (!best || job_outranks(core, job, best)))
            best = job;
    }
    return best;
}

static void grow(struct step *step, struct core_job *job, uint32_t size, int64_t room)
{
    int64_t wanted = room > 0 && !job->is_stopping ? (int64_t)size - (int64_t)job_count_staying(job) : 0;
    if (wanted <= 0)
        return;

    if (job->demand.kind == KIND_COMMAND) {
        job->is_growing = true;
        job_requeue(step, job, string_copy("there is room for more workers"));
        return;
    }
    size_t before = job->worker_count;
    capacity_claim(step->core, job, (uint32_t)(room < wanted ? room : wanted));
    job_launch(step, job, before);
}

/* A command that restarts will need the capacity that it frees. If another grew into it, the two would
 * restart each other for ever. */
static bool any_command_restarts(const struct core *core)
{
    for (size_t i = 0; i < core->preemptible.count; i++) {
        const struct core_job *job = core->preemptible.items[i];
        if (job->demand.kind == KIND_COMMAND && job->is_stopping && job->ending == JOB_QUEUED)
            return true;
    }
    return false;
}

void queue_pass(struct step *step)
{
    struct core *core = step->core;
    core->passes++;
    for (size_t i = 0; i < core->below_target.count; i++) {
        struct core_job *job = core->below_target.items[i]; /* whose replacements no limit keeps waiting */
        grow(step, job, job->demand.min_workers, capacity_for(job));
    }

    for (struct core_job *job; (job = first_fitting(core));)
        if (!try_to_place(step, job))
            job->queue->held_back_in_pass = core->passes;

    const struct core_job *blocked = core->below_target.count > 0 ? queue_first_blocked(core) : NULL;
    for (size_t i = 0; i < core->below_target.count; i++) {
        struct core_job *job = core->below_target.items[i];
        if ((!blocked || blocked->demand.priority < job->demand.priority) && room_for(core, job) > 0 &&
            !any_command_restarts(core))
            grow(step, job, job->target, room_for(core, job));
    }
    core->needs_pass = false;
}
