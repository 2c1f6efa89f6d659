#include "scheduler/service/listings.h"

#include "base/numbers.h"
#include "rpc/proto/message.h"
#include "scheduler/dispatch/info.h"
#include "scheduler/dispatch/node_info.h"
#include "scheduler/service/access.h"
#include "scheduler/storage/history.h"

#include <string.h>

/* The first keeps a message within its limit, and the second keeps one call from holding up decisions. */
enum { JOBS_AT_ONCE = 200, MAX_ENDED = 5000 };

static enum status show_status(struct scheduler *scheduler, const void *request, struct stream *stream,
                               struct error *err)
{
    JobUpdate *update;
    enum status status = call_look_up_job(scheduler, stream, ((const JobQuery *)request)->job, &update, err);
    if (status == STATUS_OK)
        stream_send(stream, update->info);
    message_free(update);
    return status;
}

static bool filter_takes_live(const JobFilter *filter, const struct job *job)
{
    const Submission *submission = job->submission;
    return !filter->of_actors == !submission_is_of_actor(submission) &&
           (!*filter->owner || strcmp(filter->owner, submission->owner) == 0) &&
           filter_takes_name(filter, submission->spec->name) &&
           filter_takes_state(filter, job_state_name(job->live_state));
}

static void add_live(struct scheduler *scheduler, const JobFilter *filter, JobList *list, int64_t *counts)
{
    for (size_t id = scheduler->core.first_job; id < scheduler->job_capacity; id++) {
        struct job *job = scheduler->jobs[id];
        if (!job || !filter_takes_live(filter, job))
            continue;

        counts[job->live_state]++;
        if (list->n_jobs < filter->max_live) {
            JobUpdate *update = job_describe(scheduler, job);
            *APPEND(list->jobs, list->n_jobs) = update->info;
            update->info = NULL;
            message_free(update);
        }
    }
}

static enum status add_counts(struct scheduler *scheduler, const JobFilter *filter, JobList *list,
                              int64_t *counts, struct error *err)
{
    enum status status = STATUS_OK;
    for (enum job_state state = JOB_QUEUED; status == STATUS_OK && state <= JOB_CANCELLED; state++) {
        if (state > JOB_RUNNING && filter_takes_state(filter, job_state_name(state)))
            status = history_count(scheduler->store, filter, job_state_name(state), &counts[state], err);
        StateCount *count = *APPEND(list->counts, list->n_counts) = message_create(&state_count__descriptor);
        count->state = string_copy(job_state_name(state));
        count->count = counts[state];
    }
    return status;
}

static void send_in_parts(struct stream *stream, const JobList *whole)
{
    JobList part = *whole;
    size_t first = 0;
    do {
        part.n_jobs = size_min(JOBS_AT_ONCE, whole->n_jobs - first);
        part.jobs = part.n_jobs > 0 ? whole->jobs + first : NULL;
        first += part.n_jobs;
        stream_send(stream, &part);
    } while (first < whole->n_jobs);
}

static enum status list_jobs(struct scheduler *scheduler, const void *request, struct stream *stream,
                             struct error *err)
{
    JobFilter filter = *(const JobFilter *)request;
    char *own = call_owner(scheduler, stream)->name;
    if (*filter.owner && strcmp(filter.owner, own) != 0 && !call_sees_all(scheduler, stream))
        return error_set(err, STATUS_FAILED, "only an administrator sees another owner's jobs");
    filter.owner = filter.are_own || !call_sees_all(scheduler, stream) ? own : filter.owner;
    filter.max_ended = (uint32_t)size_min(filter.max_ended, MAX_ENDED);

    int64_t counts[JOB_CANCELLED + 1] = {0};
    JobList *list = message_create(&job_list__descriptor);
    if (filter.max_live > 0 || filter.wants_counts)
        add_live(scheduler, &filter, list, counts);
    enum status status = history_search(scheduler->store, &filter, list, err);
    if (status == STATUS_OK && filter.wants_counts)
        status = add_counts(scheduler, &filter, list, counts, err);
    if (status == STATUS_OK)
        send_in_parts(stream, list);
    message_free(list);
    return status;
}

static enum status list_nodes(struct scheduler *scheduler, const void *request, struct stream *stream,
                              struct error *err)
{
    (void)request, (void)err;
    uint32_t owner = call_sees_all(scheduler, stream) ? EVERY_OWNER : stream_principal(stream).owner;
    for (uint32_t node = 0; node < scheduler->core.node_count; node++) {
        NodeInfo *info = node_is_listed(scheduler, node) ? node_get_info(scheduler, node, owner) : NULL;
        if (info)
            stream_send(stream, info);
        message_free(info);
    }
    return STATUS_OK;
}

const struct unary unary_status = {show_status}, unary_jobs = {list_jobs}, unary_nodes = {list_nodes};
