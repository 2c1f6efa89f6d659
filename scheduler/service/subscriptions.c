#include "scheduler/service/subscriptions.h"

#include "base/numbers.h"
#include "rpc/proto/message.h"
#include "scheduler/dispatch/node_orders.h"
#include "scheduler/dispatch/subscribers.h"
#include "scheduler/service/access.h"
#include "scheduler/service/request.h"

#include <stdlib.h>

/* A private scheduler's nodes may have been waiting for this subscriber to read. */
static void feed_more(void *context)
{
    struct subscriber *subscriber = context;
    subscriber_feed(subscriber);
    const struct job *job = job_find(subscriber->scheduler, subscriber->job);
    bool may_have_waited = job && job_passes_output(subscriber->scheduler, job);
    for (uint32_t node = 0; may_have_waited && node < subscriber->scheduler->core.node_count; node++)
        node_acknowledge(subscriber->scheduler, node);
}

/* NULL if the call is refused, or has had its request. */
static JobUpdate *look_up(struct subscriber *subscriber, uint32_t id)
{
    struct error err;
    JobUpdate *update = NULL;
    enum status status = subscriber->was_asked
                             ? STATUS_OK
                             : call_look_up_job(subscriber->scheduler, subscriber->stream, id, &update, &err);
    if (status != STATUS_OK)
        stream_finish(subscriber->stream, status, err.message);
    subscriber->was_asked = true;
    subscriber->job = update ? id : subscriber->job;
    return update;
}

static void watch(void *context, const void *message)
{
    struct subscriber *subscriber = context;
    const WatchRequest *request = message;
    JobUpdate *update = look_up(subscriber, request->job);
    if (!update)
        return;

    uint32_t ranks = 2 * (uint32_t)update->info->max_workers; /* leavers rank after the rest */
    subscriber->folder = scheduler_job_folder(subscriber->scheduler, request->job);
    subscriber->first_journal = request->first_journal;
    subscriber->end_journal = (uint32_t)size_min(request->end_journal, journal_of_rank(ranks, false));
    subscriber->positions = memory_new(subscriber->end_journal, sizeof *subscriber->positions);
    subscriber->is_merged = request->is_merged;
    for (uint32_t journal = request->first_journal; journal < subscriber->end_journal; journal++) {
        uint64_t seen = journal < request->n_offsets ? request->offsets[journal] : 0;
        uint64_t tail =
            request->tail_case ? results_find_tail(subscriber->folder, journal, request->last_lines) : 0;
        subscriber->positions[journal] = (struct position){size_max(seen, tail), .may_have_more = true};
    }

    struct job *job = job_find(subscriber->scheduler, request->job);
    if (job && request->follows) {
        subscriber_add(subscriber, job);
        message_free(update);
    } else {
        subscriber->last = update;
    }
    stream_send(subscriber->stream, &(JobUpdate)JOB_UPDATE__INIT);
    subscriber_feed(subscriber);
}

static void locate_by_name(struct subscriber *subscriber, const char *name)
{
    struct error err;
    const struct job *job =
        *name ? job_find_actor(subscriber->scheduler, stream_principal(subscriber->stream).owner, name)
              : NULL;
    error_format(&err, "no live actor is named %s", format_quoted(name).string);
    subscriber->job = job ? job->id : 0;
    if (job)
        subscriber_send_location(subscriber, NULL, "");
    else
        stream_finish(subscriber->stream, STATUS_FAILED, err.message);
}

static void locate(void *context, const void *message)
{
    struct subscriber *subscriber = context;
    const LocateRequest *request = message;
    if (!request->job && !subscriber->was_asked) {
        locate_by_name(subscriber, request->name);
        return;
    }

    JobUpdate *update = look_up(subscriber, request->job);
    struct job *job = job_find(subscriber->scheduler, request->job);
    if (update && job && job->submission->kind == JOB_KIND__ACTOR) {
        subscriber->life = request->life;
        subscriber_add(subscriber, job);
        subscriber_try_locate(subscriber);
    } else if (update && job) {
        stream_finish(subscriber->stream, STATUS_FAILED, "it is not an actor");
    } else if (update) {
        subscriber_end(subscriber, update);
    }
    message_free(update);
}

static void refuse_if_unasked(void *context)
{
    struct subscriber *subscriber = context;
    if (!subscriber->was_asked)
        call_refuse_empty(subscriber->stream);
}

static void forget(void *context, enum status status, const char *why)
{
    (void)status, (void)why;
    struct subscriber *subscriber = context;
    subscriber_remove(subscriber);
    message_free(subscriber->last);
    free(subscriber->positions);
    free(subscriber->folder);
    free(subscriber);
}

static void accept_subscriber(struct scheduler *scheduler, struct stream *stream,
                              void (*take)(void *, const void *))
{
    struct subscriber *subscriber = memory_new(1, sizeof *subscriber);
    subscriber->scheduler = scheduler;
    subscriber->stream = stream;
    stream_handle(stream, &(struct stream_handler){take, refuse_if_unasked, feed_more, forget}, subscriber);
}

void accept_watch(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    accept_subscriber(context, stream, watch);
}

void accept_locate(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    accept_subscriber(context, stream, locate);
}
