#include "scheduler/service/controls.h"

#include "rpc/proto/message.h"
#include "scheduler/driver/decide.h"
#include "scheduler/service/access.h"
#include "scheduler/service/nodes.h"
#include "scheduler/state/node.h"

#include <stdlib.h>

struct cancel_call {
    struct scheduler *scheduler;
    struct stream *stream;
    uint32_t job;
};

/* A job with no workers ends as soon as it is cancelled, and whoever has the receipt expects to see that. */
static void confirm_once_finalized(void *context)
{
    struct cancel_call *call = context;
    struct scheduler *scheduler = call->scheduler;
    uint32_t id = call->job;
    const struct job *job = job_find(scheduler, id);
    if (job && job->stored_end) { /* its last step is queued behind this turn */
        io_queue_enter(&scheduler->io, id, IO_IN_ORDER, confirm_once_finalized, call);
    } else {
        struct error err;
        call_finish(call->stream, call_confirm(scheduler, call->stream, "", &err), &err);
        free(call);
    }
    io_queue_leave(&scheduler->io, id);
}

static enum status cancel(struct scheduler *scheduler, const void *request, struct stream *stream,
                          struct error *err)
{
    const Cancellation *cancellation = request;
    JobUpdate *update;
    enum status status = call_look_up_job(scheduler, stream, cancellation->job, &update, err);
    if (status != STATUS_OK)
        return status;

    struct job *job = job_find(scheduler, cancellation->job);
    if (job)
        job->stop_signal = cancellation->signal;
    scheduler_decide(scheduler,
                     (struct event){EVENT_JOB_CANCELLED, .job = cancellation->job,
                                    .text = cancellation->reason, .number = cancellation->grace_ms});
    bool had_ended = update->info->end_case;
    message_free(update);

    const struct core_job *placed = core_job(&scheduler->core, cancellation->job);
    if (!placed || !job_has_ended(placed))
        return call_confirm(scheduler, stream, had_ended ? "it had already ended" : "", err);

    struct cancel_call *call = memory_new(1, sizeof *call);
    *call = (struct cancel_call){scheduler, stream, cancellation->job};
    stream_pause(stream);
    io_queue_enter(&scheduler->io, call->job, IO_IN_ORDER, confirm_once_finalized, call);
    return STATUS_OK;
}

static enum status scale(struct scheduler *scheduler, const void *request, struct stream *stream,
                         struct error *err)
{
    const Scaling *scaling = request;
    JobUpdate *update;
    enum status status = call_look_up_job(scheduler, stream, scaling->job, &update, err);
    if (status != STATUS_OK)
        return status;

    const JobInfo *info = update->info;
    if (info->end_case)
        status = error_set(err, STATUS_FAILED, "job %s has ended", info->id);
    else if (scaling->workers < info->min_workers || scaling->workers > info->max_workers)
        status = error_set(err, STATUS_FAILED,
                           "job %s has workers: {min: %lld, max: %lld}, and %lld is outside that", info->id,
                           (long long)info->min_workers, (long long)info->max_workers,
                           (long long)scaling->workers);
    message_free(update);
    if (status != STATUS_OK)
        return status;

    scheduler_decide(scheduler,
                     (struct event){EVENT_JOB_SCALED, .job = scaling->job, .number = scaling->workers});
    return call_confirm(scheduler, stream, "", err);
}

static enum status find_node(const struct scheduler *scheduler, const char *name, bool is_down,
                             uint32_t *node, struct error *err)
{
    *node = node_index(scheduler, name);
    if (!node_is_listed(scheduler, *node))
        return error_set(err, STATUS_FAILED, "there is no node %s; `troupe nodes` lists them",
                         format_quoted(name).string);
    if (is_down != (scheduler->nodes[*node].outage != NULL))
        return error_set(err, STATUS_FAILED, "node %s is %s", format_quoted(name).string,
                         is_down ? "not down; stop its agent first" : "down");
    return STATUS_OK;
}

static enum status drain(struct scheduler *scheduler, const void *request, struct stream *stream,
                         struct error *err)
{
    const Draining *draining = request;
    uint32_t node;
    enum status status = find_node(scheduler, draining->node, false, &node, err);
    if (status == STATUS_OK)
        status = node_drain(scheduler, node, draining->is_undone ? DRAIN_NONE : DRAIN_ASKED, err);
    return status == STATUS_OK ? call_confirm(scheduler, stream, "", err) : status;
}

static enum status clear(struct scheduler *scheduler, const void *request, struct stream *stream,
                         struct error *err)
{
    uint32_t node;
    enum status status = find_node(scheduler, ((const NodeQuery *)request)->node, false, &node, err);
    if (status != STATUS_OK)
        return status;

    scheduler_decide(scheduler, (struct event){EVENT_NODE_CLEARED, .node = node});
    return call_confirm(scheduler, stream, "", err);
}

static enum status remove_node(struct scheduler *scheduler, const void *request, struct stream *stream,
                               struct error *err)
{
    const char *name = ((const NodeQuery *)request)->node;
    uint32_t node;
    enum status status = find_node(scheduler, name, true, &node, err);
    if (status == STATUS_OK)
        status = store_write_node(scheduler->store, name, NULL, 0, err);
    if (status != STATUS_OK)
        return status;

    message_free(scheduler->nodes[node].outage);
    scheduler->nodes[node].outage = NULL;
    return call_confirm(scheduler, stream, "", err);
}

const struct unary unary_cancel = {cancel}, unary_scale = {scale}, unary_drain = {drain},
                   unary_clear = {clear}, unary_remove_node = {remove_node};
