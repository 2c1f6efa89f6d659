#include "scheduler/service/clients.h"

#include "rpc/proto/message.h"
#include "scheduler/dispatch/info.h"
#include "scheduler/driver/decide.h"
#include "scheduler/service/nodes.h"
#include "scheduler/state/node.h"

struct listing {
    struct stream *stream;
    bool of_actors;
};

static void list(const struct listing *listing, JobNews *news)
{
    if (news && news->info && listing->of_actors == info_is_of_actor(news->info))
        stream_send(listing->stream, news->info);
    message_free(news);
}

static enum status list_ended(void *context, int64_t id, const ProtobufCBinaryData blobs[2],
                              struct error *err)
{
    (void)id, (void)err;
    list(context, message_unpack(&job_news__descriptor, blobs[0]));
    return STATUS_OK;
}

static enum status list_jobs(struct scheduler *scheduler, const void *request, struct stream *stream,
                             struct error *err)
{
    const JobQuery *query = request;
    if (query->job) {
        JobNews *news;
        enum status status = job_look_up(scheduler, query->job, &news, err);
        if (status == STATUS_OK)
            stream_send(stream, news->info);
        message_free(news);
        return status;
    }

    struct listing listing = {stream, query->of_actors};
    for (size_t id = 0; id < scheduler->job_capacity; id++)
        if (scheduler->jobs[id] && !job_has_ended(core_job(&scheduler->core, (uint32_t)id)))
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

static enum status cancel(struct scheduler *scheduler, const void *request, struct stream *stream,
                          struct error *err)
{
    const Cancellation *cancellation = request;
    JobNews *news;
    enum status status = job_look_up(scheduler, cancellation->job, &news, err);
    if (status != STATUS_OK)
        return status;

    struct job *job = job_find(scheduler, cancellation->job);
    if (job)
        job->stop_signal = cancellation->signal;
    scheduler_decide(scheduler,
                     (struct event){EVENT_JOB_CANCELLED, .job = cancellation->job,
                                    .text = cancellation->reason, .number = cancellation->grace_ms});
    status = confirm(scheduler, stream, news->info->end_case ? "it had already ended" : "", err);
    message_free(news);
    return status;
}

static enum status scale(struct scheduler *scheduler, const void *request, struct stream *stream,
                         struct error *err)
{
    const Scaling *scaling = request;
    JobNews *news;
    enum status status = job_look_up(scheduler, scaling->job, &news, err);
    if (status != STATUS_OK)
        return status;

    const JobInfo *info = news->info;
    if (info->end_case)
        status = error_set(err, STATUS_FAILED, "job %s has ended", info->id);
    else if (scaling->workers < info->min_workers || scaling->workers > info->max_workers)
        status = error_set(err, STATUS_FAILED,
                           "job %s has workers: {min: %lld, max: %lld}, and %lld is outside that", info->id,
                           (long long)info->min_workers, (long long)info->max_workers,
                           (long long)scaling->workers);
    message_free(news);
    if (status != STATUS_OK)
        return status;

    scheduler_decide(scheduler,
                     (struct event){EVENT_JOB_SCALED, .job = scaling->job, .number = scaling->workers});
    return confirm(scheduler, stream, "", err);
}

static enum status drain(struct scheduler *scheduler, const void *request, struct stream *stream,
                         struct error *err)
{
    const Draining *draining = request;
    uint32_t node = node_index(scheduler, draining->node);
    if (node == scheduler->core.node_count || scheduler->core.nodes[node].state == NODE_LOST)
        return error_set(err, STATUS_FAILED, "there is no node %s; `troupe nodes` lists them",
                         phrase_quoted(draining->node).string);

    enum status status = node_drain(scheduler, node, draining->is_undone ? DRAIN_NONE : DRAIN_ASKED, err);
    return status == STATUS_OK ? confirm(scheduler, stream, "", err) : status;
}

const struct unary unary_jobs = {list_jobs}, unary_nodes = {list_nodes};
const struct unary unary_cancel = {cancel}, unary_scale = {scale}, unary_drain = {drain};
