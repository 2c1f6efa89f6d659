/* A proxy asks the scheduler where its actor is, and connects. When the stream breaks, the proxy asks the
 * scheduler for the cause, and fails the calls that were in flight with it. The other calls wait for the
 * actor to restart. */
#include "rpc/client/actors.h"

#include "base/clock.h"
#include "rpc/proto/message.h"
#include "rpc/transport/frames.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CAUSE_TIMEOUT_MS = 3000, RETRY_MS = 200, SCHEDULER_TIMEOUT_MS = 30000 /* while it is unreachable */ };

struct proxy {
    struct client *client;
    troupe_id id;
    uint32_t life;
    struct framer framer;
    troupe_future *first, **last;
    size_t pending;

    struct stream *lookup; /* a call of Locate */
    struct timer timer;
    bool is_waiting; /* for the timer */
    int64_t unreachable_since;
    size_t lost_calls; /* the pending calls that were sent on a stream that broke */
    char *stream_error;
};

static void future_destroy(troupe_future *future)
{
    *future->link = future->older;
    if (future->older)
        future->older->link = future->link;
    text_free(&future->data);
    free(future);
}

void future_release(troupe_future *future)
{
    future->is_released = true;
    if (future->is_done)
        future_destroy(future);
}

/* Takes `data`. */
static void complete_oldest(struct proxy *proxy, struct text data, bool has_failed)
{
    troupe_future *future = proxy->first;
    proxy->first = future->next;
    proxy->last = proxy->first ? proxy->last : &proxy->first;
    proxy->pending--;
    future->is_done = true;
    future->has_failed = has_failed;
    future->data = data;
    if (future->is_released)
        future_destroy(future);
}

static void fail_calls(struct proxy *proxy, size_t count, const char *what, const char *why)
{
    for (; count > 0 && proxy->first; count--) {
        struct text reason = {0};
        text_printf(&reason, "actor %u %s: %s", proxy->id, what, why);
        complete_oldest(proxy, reason, true);
    }
}

static void give_up(struct proxy *proxy, const char *what, const char *why)
{
    fail_calls(proxy, proxy->pending, what, why);
    framer_free(&proxy->framer);
    proxy->unreachable_since = 0;
}

static void stop_lookup(struct proxy *proxy)
{
    if (proxy->lookup)
        stream_abandon(proxy->lookup);
    proxy->lookup = NULL;
    proxy->is_waiting = false;
    timer_stop(proxy->client->loop, &proxy->timer);
}

static void start_lookup(struct proxy *proxy);

static void resume(void *context)
{
    struct proxy *proxy = context;
    stop_lookup(proxy);
    if (proxy->lost_calls > 0)
        fail_calls(proxy, proxy->lost_calls, "cannot be reached", proxy->stream_error);
    proxy->lost_calls = 0;
    if (proxy->framer.count > 0)
        start_lookup(proxy);
}

static void take_replies(void *context, const void *message)
{
    struct proxy *proxy = context;
    const Frames *frames = message;
    struct text data;
    for (size_t i = 0; i < frames->n_frames && proxy->first; i++)
        if (framer_take(&proxy->framer, frames->frames[i], &data))
            complete_oldest(proxy, data, frames->frames[i]->has_failed);
}

static void flush(void *context)
{
    framer_flush(&((struct proxy *)context)->framer);
}

static void lose_stream(void *context, enum status status, const char *why)
{
    (void)status;
    struct proxy *proxy = context;
    framer_free(&proxy->framer);
    free(proxy->stream_error);
    proxy->stream_error = string_copy(why);
    proxy->lost_calls = proxy->pending;
    start_lookup(proxy);
    proxy->is_waiting = true;
    timer_start(proxy->client->loop, &proxy->timer, proxy->lost_calls > 0 ? CAUSE_TIMEOUT_MS : RETRY_MS,
                resume, proxy);
}

static void connect_to(struct proxy *proxy, const Location *location)
{
    static const struct stream_handler handler = {
        .message = take_replies, .drained = flush, .closed = lose_stream};
    struct contact contact = proxy->client->contact;
    snprintf(contact.address, sizeof contact.address, "%s", location->address);
    snprintf(contact.token, sizeof contact.token, "%s", location->token);
    snprintf(contact.certificate, sizeof contact.certificate, "%s", location->certificate);

    struct channel *channel = channel_create(proxy->client->loop, &contact, &actor_host__descriptor);
    proxy->framer.stream = channel_call(channel, "Call", &handler, proxy);
    channel_destroy(channel);
    proxy->life = location->life;
    framer_flush(&proxy->framer);
}

static void take_location(void *context, const void *message)
{
    struct proxy *proxy = context;
    const Location *location = message;
    bool was_for_cause = proxy->is_waiting;
    stop_lookup(proxy);
    proxy->unreachable_since = 0;
    if (was_for_cause) {
        fail_calls(proxy, proxy->lost_calls, "died", location->cause);
        proxy->lost_calls = 0;
        resume(proxy);
    } else if (*location->address) {
        connect_to(proxy, location);
    } else {
        give_up(proxy, "is dead", location->cause);
    }
}

static void lose_lookup(void *context, enum status status, const char *why)
{
    struct proxy *proxy = context;
    proxy->lookup = NULL;
    if (proxy->is_waiting)
        return;

    struct error err;
    proxy->unreachable_since = proxy->unreachable_since ? proxy->unreachable_since : clock_milliseconds();
    proxy->is_waiting =
        status == STATUS_BROKEN && clock_milliseconds() - proxy->unreachable_since < SCHEDULER_TIMEOUT_MS;
    contact_explain(&proxy->client->contact, why, &err);
    if (proxy->is_waiting)
        timer_start(proxy->client->loop, &proxy->timer, RETRY_MS, resume, proxy);
    else
        give_up(proxy, "cannot be found", status == STATUS_BROKEN ? err.message : why);
}

static void start_lookup(struct proxy *proxy)
{
    LocateRequest request = LOCATE_REQUEST__INIT;
    request.job = proxy->id;
    request.life = proxy->life;
    proxy->life = 0;
    proxy->lookup =
        client_tell(proxy->client, "Locate", &request,
                    &(struct stream_handler){.message = take_location, .closed = lose_lookup}, proxy);
}

static struct proxy *proxy_of(struct proxy_table *proxy_table, troupe_id id)
{
    size_t at = 0;
    for (size_t end = proxy_table->count; at < end;) {
        size_t middle = at + (end - at) / 2;
        if (proxy_table->proxies[middle]->id < id)
            at = middle + 1;
        else
            end = middle;
    }
    if (at < proxy_table->count && proxy_table->proxies[at]->id == id)
        return proxy_table->proxies[at];

    struct proxy *proxy = memory_new(1, sizeof *proxy);
    *proxy = (struct proxy){proxy_table->client, id, .last = &proxy->first};
    (void)APPEND(proxy_table->proxies, proxy_table->count);
    for (size_t i = proxy_table->count - 1; i > at; i--)
        proxy_table->proxies[i] = proxy_table->proxies[i - 1];
    return proxy_table->proxies[at] = proxy;
}

static void send_frame(struct proxy *proxy, const char *method, const void *data, size_t size)
{
    Frame frame = FRAME__INIT;
    frame.is_interrupt = !method;
    frame.method = method ? (char *)method : frame.method;
    frame.data = (ProtobufCBinaryData){size, (uint8_t *)data};
    framer_send(&proxy->framer, frame);
    if (!proxy->framer.stream && !proxy->lookup && !proxy->is_waiting)
        start_lookup(proxy);
}

troupe_future *proxy_table_call(struct proxy_table *proxy_table, troupe_id actor, const char *method,
                                const void *argument, size_t size)
{
    troupe_future *future = memory_new(1, sizeof *future);
    future->link = &proxy_table->futures;
    future->older = proxy_table->futures;
    if (future->older)
        future->older->link = &future->older;
    proxy_table->futures = future;

    if (!method || size > FRAMES_MAX_BYTES) {
        future->is_done = future->has_failed = true;
        text_printf(&future->data, "a call needs a method's name, and an argument of at most %s",
                    format_bytes(FRAMES_MAX_BYTES).string);
        return future;
    }

    struct proxy *proxy = proxy_of(proxy_table, actor);
    *proxy->last = future;
    proxy->last = &future->next;
    proxy->pending++;
    send_frame(proxy, method, argument, size);
    return future;
}

void proxy_table_interrupt(struct proxy_table *proxy_table, troupe_id actor, const void *note, size_t size)
{
    send_frame(proxy_of(proxy_table, actor), NULL, note, size);
}

void proxy_table_free(struct proxy_table *proxy_table)
{
    for (size_t i = 0; i < proxy_table->count; i++) {
        struct proxy *proxy = proxy_table->proxies[i];
        stop_lookup(proxy);
        if (proxy->framer.stream)
            stream_abandon(proxy->framer.stream);
        framer_free(&proxy->framer);
        free(proxy->stream_error);
        free(proxy);
    }
    for (troupe_future *future = proxy_table->futures, *older; future; future = older) {
        older = future->older;
        future_destroy(future);
    }
    free(proxy_table->proxies);
}
