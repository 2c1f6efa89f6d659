#include "rpc/transport/reliable_stream.h"

#include "base/clock.h"
#include "rpc/proto/message.h"
#include "rpc/proto/scheduler.pb-c.h"

#include <stdlib.h>
#include <string.h>

enum { IN_FLIGHT = 4, RETRY_STEP_MS = 50, MOST_RETRY_MS = 500 };

struct kept {
    struct kept *next;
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

    struct kept *first, **last, *unsent;
    uint64_t sent;
    size_t backlog;
};

static void pump(void *context)
{
    struct reliable_stream *line = context;
    for (; line->is_up && line->unsent && stream_backlog(line->stream) < IN_FLIGHT;
         line->unsent = line->unsent->next)
        stream_send_packed(line->stream, &line->unsent->packed);
}

static void take_message(void *context, const void *message)
{
    struct reliable_stream *line = context;
    line->is_up = line->has_been_up = true;
    line->delay = 0;
    pump(line);
    if (line->settings.message)
        line->settings.message(line->settings.context, message);
}

static void dial(void *context);

static void closed(void *context, enum status status, const char *why)
{
    struct reliable_stream *line = context;
    bool was_up = line->is_up;
    line->stream = NULL;
    line->is_up = false;
    if (was_up)
        line->down_since = clock_milliseconds();

    /* At first, a handshake that fails means the wrong certificate. Later it may be a server that is going
     * down. */
    int64_t patience = line->has_been_up          ? line->settings.patience_ms
                       : strstr(why, "handshake") ? 0
                                                  : line->settings.first_patience_ms;
    if (status != STATUS_BROKEN || clock_milliseconds() - line->down_since >= patience) {
        if (line->settings.ended)
            line->settings.ended(line->settings.context, status, why);
        return;
    }

    timer_start(line->loop, &line->retry, line->delay, dial, line);
    line->delay += line->delay < MOST_RETRY_MS ? RETRY_STEP_MS : 0;
    if (was_up && line->settings.broke)
        line->settings.broke(line->settings.context, why);
}

static void dial(void *context)
{
    static const struct stream_handler handler = {.message = take_message, .drained = pump, .closed = closed};
    struct reliable_stream *line = context;
    struct channel *channel = channel_create(line->loop, line->contact, &scheduler__descriptor);
    line->stream = channel_call(channel, line->settings.method, &handler, line);
    channel_destroy(channel);

    line->unsent = line->first;
    line->settings.greet(line->settings.context, line->stream);
}

struct reliable_stream *reliable_stream_open(struct loop *loop, const struct contact *contact,
                                             const struct reliable_stream_settings *settings)
{
    struct reliable_stream *line = memory_new(1, sizeof *line);
    *line = (struct reliable_stream){loop, contact, *settings, .down_since = clock_milliseconds(),
                                     .last = &line->first};
    dial(line);
    return line;
}

void reliable_stream_close(struct reliable_stream *line)
{
    if (!line)
        return;

    timer_stop(line->loop, &line->retry);
    if (line->stream)
        stream_abandon(line->stream);
    reliable_stream_acknowledge(line, UINT64_MAX);
    free(line);
}

uint64_t reliable_stream_send(struct reliable_stream *line, struct text *packed)
{
    Numbering numbering = NUMBERING__INIT;
    numbering.number = ++line->sent;
    message_pack(&numbering, packed);

    struct kept *kept = *line->last = memory_new(1, sizeof *kept);
    *kept = (struct kept){.number = line->sent, .packed = *packed};
    *packed = (struct text){0};
    line->last = &kept->next;
    line->backlog += kept->packed.length;
    line->unsent = line->unsent ? line->unsent : kept;
    pump(line);
    return line->sent;
}

void reliable_stream_acknowledge(struct reliable_stream *line, uint64_t number)
{
    for (struct kept *kept; (kept = line->first) && kept->number <= number;) {
        line->first = kept->next;
        line->unsent = line->unsent == kept ? kept->next : line->unsent;
        line->backlog -= kept->packed.length;
        text_free(&kept->packed);
        free(kept);
    }
    if (!line->first)
        line->last = &line->first;
}

void reliable_stream_try(struct reliable_stream *line, const void *message)
{
    if (line->is_up && stream_backlog(line->stream) < IN_FLIGHT)
        stream_send(line->stream, message);
}

bool reliable_stream_is_up(const struct reliable_stream *line)
{
    return line->is_up;
}

size_t reliable_stream_backlog(const struct reliable_stream *line)
{
    return line->backlog;
}
