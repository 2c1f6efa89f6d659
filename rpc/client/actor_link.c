/* A link asks the scheduler where its actor is, and connects. When the stream breaks, the link asks the
 * scheduler for the cause, and fails the calls that were in flight with it. The other calls wait for the
 * actor to restart. */
#include "rpc/client/actor_link.h"

#include "base/clock.h"
#include "base/memory.h"

#include <stdio.h>
#include <stdlib.h>

enum { CAUSE_TIMEOUT_MS = 3000, RETRY_MS = 200, SCHEDULER_TIMEOUT_MS = 30000 /* while it is unreachable */ };

const char *actor_failure_name(enum actor_failure failure)
{
    static const char *const names[] = {"died", "cannot be reached", "is dead", "cannot be found"};
    return names[failure];
}

static void give_up(struct actor_link *link, enum actor_failure failure, const char *why)
{
    link->handler->failed(link, link->pending, failure, why);
    framer_free(&link->framer);
    link->unreachable_since = 0;
}

static void stop_lookup(struct actor_link *link)
{
    if (link->lookup)
        stream_abandon(link->lookup);
    link->lookup = NULL;
    link->is_waiting = false;
    timer_stop(link->client->loop, &link->timer);
}

static void start_lookup(struct actor_link *link);

static void resume(void *context)
{
    struct actor_link *link = context;
    stop_lookup(link);
    if (link->lost_calls > 0)
        link->handler->failed(link, link->lost_calls, ACTOR_UNREACHABLE, link->stream_error);
    link->lost_calls = 0;
    if (link->framer.count > 0)
        start_lookup(link);
}

static void take_replies(void *context, const void *message)
{
    struct actor_link *link = context;
    const Frames *frames = message;
    struct text data;
    for (size_t i = 0; i < frames->n_frames; i++)
        if (framer_take(&link->framer, frames->frames[i], &data))
            link->handler->reply(link, data, frames->frames[i]->has_failed);
}

static void flush(void *context)
{
    framer_flush(&((struct actor_link *)context)->framer);
}

static void lose_stream(void *context, enum status status, const char *why)
{
    (void)status;
    struct actor_link *link = context;
    framer_free(&link->framer);
    free(link->stream_error);
    link->stream_error = string_copy(why);
    link->lost_calls = link->pending;
    start_lookup(link);
    link->is_waiting = true;
    timer_start(link->client->loop, &link->timer, link->lost_calls > 0 ? CAUSE_TIMEOUT_MS : RETRY_MS, resume,
                link);
}

static void connect_to(struct actor_link *link, const Location *location)
{
    static const struct stream_handler handler = {
        .message = take_replies, .drained = flush, .closed = lose_stream};
    struct contact contact = link->client->contact;
    snprintf(contact.address, sizeof contact.address, "%s", location->address);
    snprintf(contact.token, sizeof contact.token, "%s", location->token);
    snprintf(contact.certificate, sizeof contact.certificate, "%s", location->certificate);

    struct channel *channel = channel_create(link->client->loop, &contact, &actor_host__descriptor);
    link->framer.stream = channel_call(channel, "Call", &handler, link);
    channel_destroy(channel);
    link->life = location->life;
    framer_flush(&link->framer);
}

static void take_location(void *context, const void *message)
{
    struct actor_link *link = context;
    const Location *location = message;
    bool was_for_cause = link->is_waiting;
    stop_lookup(link);
    link->unreachable_since = 0;
    if (was_for_cause) {
        link->handler->failed(link, link->lost_calls, ACTOR_DIED, location->cause);
        link->lost_calls = 0;
        resume(link);
    } else if (*location->address) {
        connect_to(link, location);
    } else {
        give_up(link, ACTOR_IS_DEAD, location->cause);
    }
}

static void lose_lookup(void *context, enum status status, const char *why)
{
    struct actor_link *link = context;
    link->lookup = NULL;
    if (link->is_waiting)
        return;

    struct error err;
    link->unreachable_since = link->unreachable_since ? link->unreachable_since : clock_milliseconds();
    link->is_waiting =
        status == STATUS_BROKEN && clock_milliseconds() - link->unreachable_since < SCHEDULER_TIMEOUT_MS;
    contact_explain(&link->client->contact, why, &err);
    if (link->is_waiting)
        timer_start(link->client->loop, &link->timer, RETRY_MS, resume, link);
    else
        give_up(link, ACTOR_NOT_FOUND, status == STATUS_BROKEN ? err.message : why);
}

static void start_lookup(struct actor_link *link)
{
    LocateRequest request = LOCATE_REQUEST__INIT;
    request.job = link->job;
    request.life = link->life;
    link->life = 0;
    link->lookup =
        client_tell(link->client, "Locate", &request,
                    &(struct stream_handler){.message = take_location, .closed = lose_lookup}, link);
}

void actor_link_send(struct actor_link *link, Frame frame)
{
    framer_send(&link->framer, frame);
    if (!link->framer.stream && !link->lookup && !link->is_waiting)
        start_lookup(link);
}

void actor_link_close(struct actor_link *link)
{
    stop_lookup(link);
    if (link->framer.stream)
        stream_abandon(link->framer.stream);
    framer_free(&link->framer);
    free(link->stream_error);
}
