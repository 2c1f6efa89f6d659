/* Submit, Cancel and Watch. */
#include "base/memory.h"
#include "rpc/proto/message.h"
#include "scheduler/driver.h"

#include <stdlib.h>

enum { NEWS_BYTES = 64 << 10, NEWS_IN_FLIGHT = 4 };

/* A client's call. One that watches a job is fed from the job's files, as fast as it reads, so a slow
 * or suspended client costs no memory. */
struct follower {
    struct follower *next;
    struct scheduler *scheduler;
    struct stream *stream;
    uint32_t job;
    size_t *offsets; /* by journal; NULL unless it watches */
};

static void answer(struct follower *client, uint32_t job)
{
    JobId id = JOB_ID__INIT;
    id.id = job;
    stream_send(client->stream, &id);
    stream_finish(client->stream, STATUS_OK, "");
}

static bool knows_job(struct follower *client, uint32_t job)
{
    if (job >= client->scheduler->job_count)
        stream_finish(client->stream, STATUS_INVALID, "there is no such job");
    return job < client->scheduler->job_count;
}

static void submit(void *context, const void *message)
{
    struct follower *client = context;
    struct scheduler *scheduler = client->scheduler;
    JobSpec *spec = message_copy(message);

    struct error err;
    struct results *results = NULL;
    enum status status = results_create(scheduler->results, spec, &results, &err);
    if (status != STATUS_OK) {
        message_free(spec);
        stream_finish(client->stream, status, err.message);
        return;
    }

    *APPEND(scheduler->jobs, scheduler->job_count) = (struct job){
        .spec = spec,
        .results = results,
        .workers = memory_new((size_t)spec->workers, sizeof(struct worker)),
    };
    struct demand demand = {(uint32_t)spec->workers, spec->resources->cpus, spec->recovery->timeout,
                            (uint32_t)spec->resources->gpus};
    scheduler_decide(scheduler, (struct event){EVENT_JOB_SUBMITTED, .demand = demand});
    answer(client, (uint32_t)scheduler->job_count - 1);
}

static void cancel(void *context, const void *message)
{
    struct follower *client = context;
    const Cancellation *request = message;
    if (!knows_job(client, request->job))
        return;

    scheduler_decide(client->scheduler,
                     (struct event){EVENT_JOB_CANCELLED, .job = request->job, .text = request->reason,
                                    .grace_ms = request->grace_ms});
    answer(client, request->job);
}

/* Returns whether there was anything to send. */
static bool send_news(struct follower *follower, size_t journal)
{
    uint8_t buffer[NEWS_BYTES];
    const struct results *results = follower->scheduler->jobs[follower->job].results;
    ProtobufCBinaryData bytes = {
        results_read(results, journal, follower->offsets[journal], buffer, sizeof buffer), buffer};
    if (bytes.len == 0)
        return false;
    follower->offsets[journal] += bytes.len;

    ActorId actor = ACTOR_ID__INIT;
    Output output = OUTPUT__INIT;
    JobNews news = JOB_NEWS__INIT;
    if (journal == JOURNAL_EVENTS) {
        news.kind_case = JOB_NEWS__KIND_EVENTS;
        news.events = bytes;
    } else {
        actor.job = follower->job;
        actor.worker = (uint32_t)(journal - JOURNAL_FIRST_LOG);
        output.actor = &actor;
        output.text = bytes;
        news.kind_case = JOB_NEWS__KIND_OUTPUT;
        news.output = &output;
    }
    stream_send(follower->stream, &news);
    return true;
}

static void send_outcome(struct follower *follower, const struct core_job *job)
{
    Outcome outcome = OUTCOME__INIT;
    outcome.status = (int32_t)job->status;
    outcome.error = job->error ? job->error : "";

    JobNews news = JOB_NEWS__INIT;
    news.kind_case = JOB_NEWS__KIND_OUTCOME;
    news.outcome = &outcome;
    stream_send(follower->stream, &news);
    stream_finish(follower->stream, STATUS_OK, "");
}

static void feed(void *context)
{
    struct follower *follower = context;
    if (!follower->offsets)
        return;

    size_t journals = results_journal_count(follower->scheduler->jobs[follower->job].results);
    for (bool more = true; more;) {
        if (stream_backlog(follower->stream) >= NEWS_IN_FLIGHT)
            return;
        more = false;
        for (size_t journal = 0; journal < journals; journal++)
            more |= send_news(follower, journal);
    }

    const struct core_job *job = &follower->scheduler->core.jobs[follower->job];
    if (job_has_ended(job))
        send_outcome(follower, job);
}

void followers_feed(struct scheduler *scheduler, uint32_t job)
{
    for (struct follower *follower = scheduler->jobs[job].followers; follower; follower = follower->next)
        feed(follower);
}

static void watch(void *context, const void *message)
{
    struct follower *follower = context;
    const JobId *id = message;
    if (follower->offsets || !knows_job(follower, id->id))
        return;

    struct job *job = &follower->scheduler->jobs[id->id];
    follower->job = id->id;
    follower->offsets = memory_new(results_journal_count(job->results), sizeof *follower->offsets);
    follower->next = job->followers;
    job->followers = follower;
    feed(follower);
}

static void refuse_if_unasked(void *context)
{
    struct follower *client = context;
    if (!client->offsets)
        stream_finish(client->stream, STATUS_INVALID, "the call carried no request");
}

static void forget(void *context, enum status status, const char *why)
{
    (void)status, (void)why;
    struct follower *client = context;
    if (client->offsets) {
        struct follower **link = &client->scheduler->jobs[client->job].followers;
        while (*link != client)
            link = &(*link)->next;
        *link = client->next;
    }
    free(client->offsets);
    free(client);
}

static void accept_client(struct scheduler *scheduler, struct stream *stream,
                          void (*serve)(void *, const void *))
{
    struct follower *client = memory_new(1, sizeof *client);
    client->scheduler = scheduler;
    client->stream = stream;
    stream_handle(stream, &(struct stream_handler){serve, refuse_if_unasked, feed, forget}, client);
}

void accept_submit(void *context, struct stream *stream)
{
    accept_client(context, stream, submit);
}

void accept_cancel(void *context, struct stream *stream)
{
    accept_client(context, stream, cancel);
}

void accept_watch(void *context, struct stream *stream)
{
    accept_client(context, stream, watch);
}
