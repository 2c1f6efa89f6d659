#include "scheduler/dispatch/subscribers.h"

#include "rpc/proto/message.h"

enum { NEWS_BYTES = 64 << 10, NEWS_IN_FLIGHT = 4, MAX_LAG_BYTES = 1 << 20 };

void subscriber_add(struct subscriber *subscriber, struct job *job)
{
    subscriber->link = &job->subscribers;
    subscriber->next = job->subscribers;
    if (subscriber->next)
        subscriber->next->link = &subscriber->next;
    job->subscribers = subscriber;
}

void subscriber_remove(struct subscriber *subscriber)
{
    if (subscriber->link)
        *subscriber->link = subscriber->next;
    if (subscriber->link && subscriber->next)
        subscriber->next->link = subscriber->link;
    subscriber->link = NULL;
}

/* Returns whether there may be more. */
static bool send_update(struct subscriber *subscriber, uint32_t journal)
{
    uint8_t buffer[NEWS_BYTES];
    struct position *position = &subscriber->positions[journal];
    JobUpdate update = JOB_UPDATE__INIT;
    update.journal = journal;
    update.text = (ProtobufCBinaryData){
        results_follow(subscriber->folder, journal, &position->offset, buffer, sizeof buffer), buffer};
    update.offset = position->offset;
    if (update.text.len > 0)
        stream_send(subscriber->stream, &update);
    return update.text.len > 0;
}

void subscriber_feed(struct subscriber *subscriber)
{
    for (bool more = true; more;) {
        if (stream_backlog(subscriber->stream) >= NEWS_IN_FLIGHT)
            return;
        more = false;
        for (uint32_t journal = subscriber->first_journal; journal < subscriber->end_journal; journal++)
            if (subscriber->positions[journal].may_have_more)
                more |= subscriber->positions[journal].may_have_more = send_update(subscriber, journal);
    }

    if (subscriber->last) {
        stream_send(subscriber->stream, subscriber->last);
        stream_finish(subscriber->stream, STATUS_OK, "");
    }
}

void subscribers_feed(struct job *job, uint32_t journal)
{
    for (struct subscriber *subscriber = job->subscribers; subscriber; subscriber = subscriber->next) {
        if (journal >= subscriber->first_journal && journal < subscriber->end_journal) {
            subscriber->positions[journal].may_have_more = true;
            subscriber_feed(subscriber);
        }
    }
}

static const struct subscriber *first_log_subscriber(const struct job *job)
{
    const struct subscriber *first = NULL;
    for (const struct subscriber *subscriber = job->subscribers; subscriber; subscriber = subscriber->next)
        first = subscriber->end_journal > JOURNAL_FIRST_LOG ? subscriber : first;
    return first;
}

uint64_t subscribers_offset(const struct job *job, uint32_t journal)
{
    const struct subscriber *subscriber = first_log_subscriber(job);
    return subscriber && journal < subscriber->end_journal ? subscriber->positions[journal].offset : 0;
}

bool subscribers_are_behind(const struct job *job)
{
    const struct subscriber *subscriber = first_log_subscriber(job);
    for (uint32_t journal = JOURNAL_FIRST_LOG; subscriber && journal < subscriber->end_journal; journal++)
        if (subscriber->positions[journal].may_have_more &&
            results_length(subscriber->folder, journal) >
                subscriber->positions[journal].offset + MAX_LAG_BYTES)
            return true;
    return !subscriber;
}

void subscriber_send_location(struct subscriber *subscriber, const struct worker *worker, const char *cause)
{
    Location location = LOCATION__INIT;
    location.job = subscriber->job;
    location.cause = (char *)cause;
    if (worker) {
        location.life = worker->id + 1;
        location.address = worker->address;
        location.certificate = subscriber->scheduler->identity.actors.certificate;
    }
    stream_send(subscriber->stream, &location);
    stream_finish(subscriber->stream, STATUS_OK, "");
    subscriber_remove(subscriber);
}

void subscriber_try_locate(struct subscriber *subscriber)
{
    const struct core_job *job = core_job(&subscriber->scheduler->core, subscriber->job);
    const struct core_worker *placed =
        job->worker_count > 0 && job->workers[0]->state != WORKER_STOPPING ? job->workers[0] : NULL;
    const struct worker *worker = placed ? worker_find(subscriber->scheduler, job->id, placed->id) : NULL;
    if (job->error)
        subscriber_send_location(subscriber, NULL, job->error);
    else if (subscriber->life && !(placed && placed->id + 1 == subscriber->life))
        subscriber_send_location(subscriber, NULL, job->cause ? job->cause : "it was stopped");
    else if (!subscriber->life && worker && worker->address)
        subscriber_send_location(subscriber, worker, "");
}

void subscribers_locate(struct job *job)
{
    for (struct subscriber *subscriber = job->subscribers, *next; subscriber; subscriber = next) {
        next = subscriber->next;
        if (!subscriber->folder)
            subscriber_try_locate(subscriber);
    }
}

void subscriber_end(struct subscriber *subscriber, const JobUpdate *update)
{
    subscriber_remove(subscriber);
    subscriber->last = message_copy(update);
    if (subscriber->folder)
        subscriber_feed(subscriber);
    else
        subscriber_send_location(subscriber, NULL,
                                 update->info->why_case ? update->info->error : update->info->state);
}
