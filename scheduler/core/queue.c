/* Which job is placed next: first those that have lost workers that they need, then the queue by priority and
 * age, then elastic jobs that would like more. */
#include "base/memory.h"
#include "scheduler/core/capacity.h"
#include "scheduler/core/step.h"

#include <inttypes.h>
#include <stdlib.h>

static bool outranks(const struct core_job *a, const struct core_job *b)
{
    return a->demand.priority != b->demand.priority ? a->demand.priority > b->demand.priority : a->id < b->id;
}

static bool wants_the_same(const struct core_job *a, const struct core_job *b)
{
    return a->shape == b->shape && a->demand.min_workers == b->demand.min_workers &&
           a->demand.strategy == b->demand.strategy && a->demand.priority == b->demand.priority;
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

static bool fits(const struct slot_histogram *histogram, const struct core_job *job)
{
    return histogram_capacity(histogram, job->demand.strategy) >= job->demand.min_workers;
}

/* One that could not run even on an empty cluster holds nobody back. */
static bool is_blocked(const struct core_job *job)
{
    return !fits(&job->shape->free, job) && fits(&job->shape->total, job);
}

struct core_job *queue_first_blocked(const struct core *core)
{
    struct core_job *best = NULL;
    for (size_t i = 0; i < core->queue_count; i++)
        if (is_blocked(core->queues[i]->first) && (!best || outranks(core->queues[i]->first, best)))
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
        if (*slot && !fits(&(*slot)->job->shape->total, (*slot)->job))
            drop_reservation(slot);
        if (*worst && (!*slot || outranks((*worst)->job, (*slot)->job)))
            worst = slot;
    }
    if (*worst && outranks((*worst)->job, job))
        return NULL;

    drop_reservation(worst);
    struct reservation *reservation = *worst = memory_new(1, sizeof *reservation);
    reservation->job = job;
    reservation->since = core->placements;
    projection_open(&reservation->projection, core, job->shape);
    return reservation;
}

static bool holds_back(const struct reservation *reservation, const struct core_job *job)
{
    return reservation && outranks(reservation->job, job) && (job->demand.cpus > 0 || job->demand.gpus > 0) &&
           (reservation->is_preempting || fits(&reservation->projection.histogram, reservation->job));
}

static bool takes_reserved_capacity(const struct core *core, const struct core_job *job)
{
    for (size_t i = 0; i < CORE_RESERVATIONS; i++)
        for (size_t j = 0; holds_back(core->reservations[i], job) && j < job->worker_count; j++)
            if (core->reservations[i]->job->shape->nodes[job->workers[j]->node].total > 0)
                return true;
    return false;
}

static bool try_to_place(struct step *step, struct core_job *job)
{
    struct core *core = step->core;
    for (size_t i = 0; i < CORE_RESERVATIONS; i++)
        if (holds_back(core->reservations[i], job) && core->reservations[i]->job->shape == job->shape)
            return false;
    for (size_t i = 0; i < core->queue_count; i++)
        if (outranks(core->queues[i]->first, job) && is_blocked(core->queues[i]->first))
            queue_reserve(core, core->queues[i]->first);

    int64_t capacity = capacity_for(job);
    capacity_claim(core, job, capacity < job->target ? (uint32_t)capacity : job->target);
    if (takes_reserved_capacity(core, job)) {
        while (job->worker_count > 0)
            capacity_release(core, job->workers[job->worker_count - 1]);
        return false;
    }

    queue_remove(core, job);
    job_launch(step, job, 0);
    return true;
}

static struct core_job *first_fitting(const struct core *core)
{
    struct core_job *best = NULL;
    for (size_t i = 0; i < core->queue_count; i++) {
        struct core_job *job = core->queues[i]->first;
        if (job->queue->held_back_in_pass != core->passes && fits(&job->shape->free, job) &&
            (!best || outranks(job, best)))
            best = job;
    }
    return best;
}

static void grow(struct step *step, struct core_job *job, uint32_t size)
{
    int64_t capacity = job->is_stopping ? 0 : capacity_for(job),
            wanted = capacity > 0 ? (int64_t)size - (int64_t)job_count_staying(job) : 0;
    if (wanted <= 0)
        return;

    if (job->demand.kind == KIND_COMMAND) {
        job->is_growing = true;
        job_requeue(step, job, string_copy("there is room for more workers"));
        return;
    }
    size_t before = job->worker_count;
    capacity_claim(step->core, job, (uint32_t)(capacity < wanted ? capacity : wanted));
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
    for (size_t i = 0; i < core->below_target.count; i++)
        grow(step, core->below_target.items[i], core->below_target.items[i]->demand.min_workers);

    for (struct core_job *job; (job = first_fitting(core));)
        if (!try_to_place(step, job))
            job->queue->held_back_in_pass = core->passes;

    const struct core_job *blocked = core->below_target.count > 0 ? queue_first_blocked(core) : NULL;
    for (size_t i = 0; i < core->below_target.count; i++)
        if ((!blocked || blocked->demand.priority < core->below_target.items[i]->demand.priority) &&
            capacity_for(core->below_target.items[i]) > 0 && !any_command_restarts(core))
            grow(step, core->below_target.items[i], core->below_target.items[i]->target);
    core->needs_pass = false;
}

static void describe_need(const struct core_job *job, struct text *out)
{
    static const char *const strategies[] = {"", "", ", all on one node", ", each on a node of its own"};
    const struct demand *demand = &job->demand;
    text_printf(out, "it needs %u worker%s with %" PRId64 " CPU%s", demand->min_workers,
                demand->min_workers == 1 ? "" : "s", demand->cpus, demand->cpus == 1 ? "" : "s");
    if (demand->gpus > 0)
        text_printf(out, " and %u GPU%s", demand->gpus, demand->gpus == 1 ? "" : "s");
    for (const char *c = job->shape->labels; *c; c++)
        text_printf(out, "%s%c", c == job->shape->labels ? " and the labels " : "", *c == '\n' ? ',' : *c);
    text_truncate(out, out->length - (*job->shape->labels != '\0'));
    text_printf(out, "%s", demand->min_workers > 1 ? strategies[demand->strategy] : "");
}

static void explain_queued(const struct core *core, const struct core_job *job, struct text *out)
{
    const struct core_job *ahead = job->before ? job->queue->first : NULL;
    for (size_t i = 0; !ahead && i < CORE_RESERVATIONS; i++)
        if (holds_back(core->reservations[i], job))
            ahead = core->reservations[i]->job;

    int64_t total = histogram_capacity(&job->shape->total, job->demand.strategy);
    describe_need(job, out);
    if (total < job->demand.min_workers)
        text_printf(out, ", and even with nothing running the cluster's nodes have room for %" PRId64, total);
    else if (!fits(&job->shape->free, job))
        text_printf(out, ", and there is room for %" PRId64 " now", capacity_for(job));
    if (total >= job->demand.min_workers && ahead)
        text_printf(out, "; job %u goes first", ahead->id);
}

static bool lacks_workers(const struct core_job *job)
{
    return job->below_target_at && job->demand.kind != KIND_COMMAND &&
           job_count_staying(job) < job->demand.min_workers;
}

bool core_job_needs_more_nodes(const struct core_job *job)
{
    return (job->queue || lacks_workers(job)) && !fits(&job->shape->total, job);
}

void core_explain(const struct core *core, const struct core_job *job, struct text *out)
{
    size_t staying = job_count_staying(job), before = out->length;
    if (job->queue) {
        explain_queued(core, job, out);
    } else if (job->state == JOB_QUEUED) {
        text_printf(out, "it waits for a seat in placement group %u", job->demand.group);
    } else if (lacks_workers(job)) {
        text_printf(out, "waiting for workers, with its state kept: ");
        describe_need(job, out);
        text_printf(out, ", and has %zu", staying);
    }
    for (size_t i = 0; out->length > before && i < job->shape->avoided_count; i++)
        text_printf(out, "%s%s", i ? ", " : "; it avoids node ", core->nodes[job->shape->avoided[i]].name);
}
