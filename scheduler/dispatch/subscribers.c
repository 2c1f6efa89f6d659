#include "scheduler/dispatch/subscribers.h"

#include "rpc/proto/message.h"
#include "scheduler/state/token.h"

#include <stdlib.h>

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

/* The journal whose unsent text may be the oldest; `end_journal` if all has been sent. */
static uint32_t find_oldest(const struct subscriber *subscriber)
{
    const struct position *positions = subscriber->positions;
    uint32_t oldest = subscriber->end_journal;
    for (uint32_t journal = subscriber->first_journal; journal < subscriber->end_journal; journal++)
        if (positions[journal].may_have_more &&
            (oldest == subscriber->end_journal || positions[journal].time < positions[oldest].time))
            oldest = journal;
    return oldest;
}

/* It is sent even with no text, since the client waits to hear that there is none. */
static void send_with_times(struct subscriber *subscriber, JobUpdate *update)
{
    struct log_pieces pieces = results_read_times(subscriber->folder, update->journal,
                                                  update->offset - update->text.len, update->offset);
    update->piece_bytes = pieces.bytes;
    update->piece_times = pieces.times;
    update->n_piece_bytes = update->n_piece_times = pieces.count;
    if (pieces.count > 0)
        subscriber->positions[update->journal].time = pieces.times[pieces.count - 1];

    uint32_t next = find_oldest(subscriber);
    update->complete_until = next < subscriber->end_journal ? subscriber->positions[next].time : INT64_MAX;
    stream_send(subscriber->stream, update);
    free(pieces.bytes);
    free(pieces.times);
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
    position->may_have_more = update.text.len > 0;
    if (subscriber->is_merged)
        send_with_times(subscriber, &update);
    else if (update.text.len > 0)
        stream_send(subscriber->stream, &update);
    return position->may_have_more;
}

/* Each of these returns whether there may be more. */
static bool send_each(struct subscriber *subscriber)
{
    bool more = false;
    for (uint32_t journal = subscriber->first_journal; journal < subscriber->end_journal; journal++)
        if (subscriber->positions[journal].may_have_more)
            more |= send_update(subscriber, journal);
    return more;
}

static bool send_oldest(struct subscriber *subscriber)
{
    uint32_t journal = find_oldest(subscriber);
    if (journal < subscriber->end_journal)
        send_update(subscriber, journal);
    return journal < subscriber->end_journal;
}

void subscriber_feed(struct subscriber *subscriber)
{
    for (bool more = true; more; more = (subscriber->is_merged ? send_oldest : send_each)(subscriber))
        if (stream_backlog(subscriber->stream) >= NEWS_IN_FLIGHT)
            return;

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
    struct short_string token;
    const struct job *job = job_find(subscriber->scheduler, subscriber->job);
    if (job && job->submission->spec->python_actor)
        location.handle = job->submission->spec->python_actor->handle;
    if (worker) {
        token = token_of_callers(subscriber->scheduler, job);
        location.token = token.string;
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
