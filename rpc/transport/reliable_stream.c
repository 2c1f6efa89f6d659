#include "rpc/transport/reliable_stream.h"

#include "base/clock.h"
#include "rpc/proto/message.h"
#include "rpc/proto/scheduler.pb-c.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { IN_FLIGHT = 4, RETRY_STEP_MS = 50, MAX_RETRY_MS = 500 };

struct unacked {
    struct unacked *next;
    uint64_t number;
    struct text packed;
};

struct reliable_stream {
    struct loop *loop;
    const struct contact *contact;
    struct reliable_stream_settings settings;
    struct stream *stream; /* NULL between connections */
    struct timer retry;
    bool is_up, has_been_up;
    int64_t down_since, delay;

    struct unacked *first, **last, *unsent;
    uint64_t sent;
    size_t backlog;
};

static void pump(void *context)
{
    struct reliable_stream *reliable = context;
    for (; reliable->is_up && reliable->unsent && stream_backlog(reliable->stream) < IN_FLIGHT;
         reliable->unsent = reliable->unsent->next)
        stream_send_packed(reliable->stream, &reliable->unsent->packed);
}

static void take_message(void *context, const void *message)
{
    struct reliable_stream *reliable = context;
    reliable->is_up = reliable->has_been_up = true;
    reliable->delay = 0;
    pump(reliable);
    if (reliable->settings.message)
        reliable->settings.message(reliable->settings.context, message);
}

static void dial(void *context);

static void closed(void *context, enum status status, const char *why)
{
    struct reliable_stream *reliable = context;
    bool was_up = reliable->is_up;
    reliable->stream = NULL;
    reliable->is_up = false;
    if (was_up)
        reliable->down_since = clock_milliseconds();

    /* At first, a handshake that fails means the wrong certificate. Later it may be a server that is going
     * down. */
    int64_t timeout_ms = reliable->has_been_up      ? reliable->settings.timeout_ms
                         : strstr(why, "handshake") ? 0
                                                    : reliable->settings.first_timeout_ms;
    bool is_gone = reliable->settings.never_restarts && strstr(why, strerror(ECONNREFUSED));
    if (status != STATUS_BROKEN || is_gone || clock_milliseconds() - reliable->down_since >= timeout_ms) {
        if (reliable->settings.ended)
            reliable->settings.ended(reliable->settings.context, status, why);
        return;
    }

    timer_start(reliable->loop, &reliable->retry, reliable->delay, dial, reliable);
    reliable->delay += reliable->delay < MAX_RETRY_MS ? RETRY_STEP_MS : 0;
    if (was_up && reliable->settings.broke)
        reliable->settings.broke(reliable->settings.context, why);
}

static void dial(void *context)
{
    static const struct stream_handler handler = {.message = take_message, .drained = pump, .closed = closed};
    struct reliable_stream *reliable = context;
    struct channel *channel = channel_create(reliable->loop, reliable->contact, &scheduler__descriptor);
    reliable->stream = channel_call(channel, reliable->settings.method, &handler, reliable);
    channel_destroy(channel);

    reliable->unsent = reliable->first;
    reliable->settings.send_hello(reliable->settings.context, reliable->stream);
}

struct reliable_stream *reliable_stream_open(struct loop *loop, const struct contact *contact,
                                             const struct reliable_stream_settings *settings)
{
    struct reliable_stream *reliable = memory_new(1, sizeof *reliable);
    *reliable = (struct reliable_stream){loop, contact, *settings, .down_since = clock_milliseconds(),
                                         .last = &reliable->first};
    dial(reliable);
    return reliable;
}

void reliable_stream_close(struct reliable_stream *reliable)
{
    if (!reliable)
        return;

    timer_stop(reliable->loop, &reliable->retry);
    if (reliable->stream)
        stream_abandon(reliable->stream);
    reliable_stream_acknowledge(reliable, UINT64_MAX);
    free(reliable);
}

uint64_t reliable_stream_send(struct reliable_stream *reliable, struct text *packed)
{
    Numbering numbering = NUMBERING__INIT;
    numbering.number = ++reliable->sent;
    message_pack(&numbering, packed);

    struct unacked *unacked = *reliable->last = memory_new(1, sizeof *unacked);
    *unacked = (struct unacked){.number = reliable->sent, .packed = *packed};
    *packed = (struct text){0};
    reliable->last = &unacked->next;
    reliable->backlog += unacked->packed.length;
    reliable->unsent = reliable->unsent ? reliable->unsent : unacked;
    pump(reliable);
    return reliable->sent;
}

void reliable_stream_acknowledge(struct reliable_stream *reliable, uint64_t number)
{
    for (struct unacked *unacked; (unacked = reliable->first) && unacked->number <= number;) {
        reliable->first = unacked->next;
        reliable->unsent = reliable->unsent == unacked ? unacked->next : reliable->unsent;
        reliable->backlog -= unacked->packed.length;
        text_free(&unacked->packed);
        free(unacked);
    }
    if (!reliable->first)
        reliable->last = &reliable->first;
}

void reliable_stream_try(struct reliable_stream *reliable, const void *message)
{
    if (reliable->is_up && stream_backlog(reliable->stream) < IN_FLIGHT)
        stream_send(reliable->stream, message);
}

void reliable_stream_reconnect(struct reliable_stream *reliable, const char *why)
{
    if (!reliable->is_up)
        return;
    stream_abandon(reliable->stream);
    closed(reliable, STATUS_BROKEN, why);
}

bool reliable_stream_is_up(const struct reliable_stream *reliable)
{
    return reliable->is_up;
}

size_t reliable_stream_backlog(const struct reliable_stream *reliable)
{
    return reliable->backlog;
}
