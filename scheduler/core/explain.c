/* Why a job waits, in words. */
#include "scheduler/core/step.h"

#include <inttypes.h>

static void describe_need(const struct core_job *job, struct text *out)
{
    static const char *const strategies[] = {"", "", ", all on one node", ", each on a node of its own"};
    const struct demand *demand = &job->demand;
    text_printf(out, "it needs %u worker%s with %g CPU%s", demand->min_workers,
                demand->min_workers == 1 ? "" : "s", demand->cpus, demand->cpus == 1 ? "" : "s");
    if (demand->memory > 0)
        text_printf(out, " and %s", format_bytes((size_t)demand->memory).string);
    if (demand->gpu_share)
        text_printf(out, " and %g of a GPU", (double)demand->gpu_share / CORE_WHOLE_GPU);
    else if (demand->gpus > 0)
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
        if (reservation_holds_back(core, core->reservations[i], job))
            ahead = core->reservations[i]->job;

    int64_t total = histogram_capacity(&job->shape->total, job->demand.strategy);
    describe_need(job, out);
    if (total < job->demand.min_workers)
        text_printf(out, ", and even with nothing running the cluster's nodes have room for %" PRId64, total);
    else if (!job_fits(&job->shape->free, job))
        text_printf(out, ", and there is room for %" PRId64 " now", capacity_for(job));
    for (size_t i = 0; !job_fits(&job->shape->free, job) && i < core->node_count; i++)
        if (core->nodes[i].record.avoided_until && job->shape->nodes[i].has_labels)
            text_printf(out, "; all jobs avoid node %s for now", core->nodes[i].name);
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
    return (job->queue || lacks_workers(job)) && !job_fits(&job->shape->total, job);
}

void core_explain(const struct core *core, const struct core_job *job, struct text *out)
{
    size_t staying = job_count_staying(job), before = out->length;
    if (job->queue && job_fits(&job->shape->total, job) && !limits_let_start(core, job)) {
        limits_explain(core, job, out);
    } else if (job->queue) {
        explain_queued(core, job, out);
    } else if (job->state == JOB_QUEUED && job->demand.group) {
        text_printf(out, "it waits for a seat in placement group %u", job->demand.group);
    } else if (lacks_workers(job)) {
        text_printf(out, "waiting for workers, with its state kept: ");
        describe_need(job, out);
        text_printf(out, ", and has %zu", staying);
    }
    for (size_t i = 0; out->length > before && i < job->shape->avoided_count; i++)
        text_printf(out, "%s%s", i ? ", " : "; it avoids node ", core->nodes[job->shape->avoided[i]].name);
}
