#include "scheduler/service/clients.h"

#include "rpc/proto/message.h"
#include "scheduler/dispatch/info.h"
#include "scheduler/driver/decide.h"
#include "scheduler/service/nodes.h"
#include "scheduler/state/node.h"

#include <stdlib.h>

struct listing {
    struct scheduler *scheduler;
    struct stream *stream;
    bool of_actors;
};

static void list(const struct listing *listing, JobUpdate *update)
{
    if (update && update->info && listing->of_actors == info_is_of_actor(update->info))
        stream_send(listing->stream, update->info);
    message_free(update);
}

static enum status list_ended(void *context, int64_t id, const ProtobufCBinaryData blobs[2],
                              struct error *err)
{
    (void)err;
    const struct listing *listing = context;
    if (!job_find(listing->scheduler, (uint32_t)id)) /* or it is being finalized, and was listed as live */
        list(listing, message_unpack(&job_update__descriptor, blobs[0]));
    return STATUS_OK;
}

static enum status list_jobs(struct scheduler *scheduler, const void *request, struct stream *stream,
                             struct error *err)
{
    const JobQuery *query = request;
    if (query->job) {
        JobUpdate *update;
        enum status status = job_look_up(scheduler, query->job, &update, err);
        if (status == STATUS_OK)
            stream_send(stream, update->info);
        message_free(update);
        return status;
    }

    struct listing listing = {scheduler, stream, query->of_actors};
    for (size_t id = 0; id < scheduler->job_capacity; id++)
        if (scheduler->jobs[id])
            list(&listing, job_describe(scheduler, scheduler->jobs[id]));
    return store_read_ended_jobs(scheduler->store, 0, UINT32_MAX, list_ended, &listing, err);
}

static enum status list_nodes(struct scheduler *scheduler, const void *request, struct stream *stream,
                              struct error *err)
{
    (void)request, (void)err;
    for (uint32_t node = 0; node < scheduler->core.node_count; node++) {
        NodeInfo *info = node_get_info(scheduler, node);
        if (scheduler->core.nodes[node].state != NODE_LOST)
            stream_send(stream, info);
        message_free(info);
    }
    return STATUS_OK;
}

static enum status confirm(const struct scheduler *scheduler, struct stream *stream, const char *note,
                           struct error *err)
{
    if (scheduler->unstored.count > 0)
        return error_set(err, STATUS_FAILED, "it is being done, but a restart would forget it: %s",
                         scheduler->store_failure.message);

    Receipt receipt = RECEIPT__INIT;
    receipt.note = (char *)note;
    stream_send(stream, &receipt);
    return STATUS_OK;
}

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
        call_finish(call->stream, confirm(scheduler, call->stream, "", &err), &err);
        free(call);
    }
    io_queue_leave(&scheduler->io, id);
}

static enum status cancel(struct scheduler *scheduler, const void *request, struct stream *stream,
                          struct error *err)
{
    const Cancellation *cancellation = request;
    JobUpdate *update;
    enum status status = job_look_up(scheduler, cancellation->job, &update, err);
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
        return confirm(scheduler, stream, had_ended ? "it had already ended" : "", err);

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
    enum status status = job_look_up(scheduler, scaling->job, &update, err);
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
    return confirm(scheduler, stream, "", err);
}

static enum status find_node(const struct scheduler *scheduler, const char *name, uint32_t *node,
                             struct error *err)
{
    *node = node_index(scheduler, name);
    if (*node == scheduler->core.node_count || scheduler->core.nodes[*node].state == NODE_LOST)
        return error_set(err, STATUS_FAILED, "there is no node %s; `troupe nodes` lists them",
                         format_quoted(name).string);
    return STATUS_OK;
}

static enum status drain(struct scheduler *scheduler, const void *request, struct stream *stream,
                         struct error *err)
{
    const Draining *draining = request;
    uint32_t node;
    enum status status = find_node(scheduler, draining->node, &node, err);
    if (status == STATUS_OK)
        status = node_drain(scheduler, node, draining->is_undone ? DRAIN_NONE : DRAIN_ASKED, err);
    return status == STATUS_OK ? confirm(scheduler, stream, "", err) : status;
}

static enum status clear(struct scheduler *scheduler, const void *request, struct stream *stream,
                         struct error *err)
{
    uint32_t node;
    enum status status = find_node(scheduler, ((const Clearing *)request)->node, &node, err);
    if (status != STATUS_OK)
        return status;

    scheduler_decide(scheduler, (struct event){EVENT_NODE_CLEARED, .node = node});
    return confirm(scheduler, stream, "", err);
}

const struct unary unary_jobs = {list_jobs}, unary_nodes = {list_nodes};
const struct unary unary_cancel = {cancel}, unary_scale = {scale}, unary_drain = {drain},
                   unary_clear = {clear};
