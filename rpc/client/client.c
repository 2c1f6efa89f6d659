#include "rpc/client/client.h"

#include "base/memory.h"
#include "rpc/proto/scheduler.pb-c.h"
#include "rpc/transport/channel.h"

#include <stdlib.h>
#include <string.h>

enum { LONGEST_OUTPUT_LINE = 64 << 10 };

struct client {
    struct channel *channel;
    struct job_listener listener;
    bool accepted, ended;
    JobId job;
    Cancellation cancellation; /* has a reason once one was asked for */

    /* Lines that are not whole yet. */
    struct text event;
    struct text *outputs;
    size_t worker_count;
};

static void call_once(struct client *client, const char *method, const void *request,
                      const struct stream_handler *handler)
{
    struct stream *stream = channel_call(client->channel, method, handler, client);
    stream_send(stream, request);
    stream_finish(stream, STATUS_OK, "");
}

/* The next whole line from *at on, which it ends with a NUL. NULL if there is none. */
static const char *next_line(struct text *text, size_t *at)
{
    char *line = text->data + *at, *end = *at < text->length ? memchr(line, '\n', text->length - *at) : NULL;
    if (!end)
        return NULL;
    *end = '\0';
    *at += (size_t)(end - line) + 1;
    return line;
}

static void take_events(struct client *client, ProtobufCBinaryData bytes)
{
    size_t at = 0;
    text_append(&client->event, bytes.data, bytes.len);
    for (const char *line; (line = next_line(&client->event, &at));)
        client->listener.event(client->listener.context, line);
    text_consume(&client->event, at);
}

static void flush_output(struct client *client, uint32_t rank)
{
    if (client->outputs[rank].length > 0)
        client->listener.output(client->listener.context, rank, client->outputs[rank].data);
    text_free(&client->outputs[rank]);
}

static void take_output(struct client *client, uint32_t rank, ProtobufCBinaryData bytes)
{
    size_t at = 0;
    struct text *output = &client->outputs[rank];
    text_append(output, bytes.data, bytes.len);
    for (const char *line; (line = next_line(output, &at));)
        client->listener.output(client->listener.context, rank, line);
    text_consume(output, at);

    if (output->length >= LONGEST_OUTPUT_LINE)
        flush_output(client, rank);
}

static void end(struct client *client, enum status status, const char *error)
{
    if (client->ended)
        return;
    client->ended = true;
    for (uint32_t rank = 0; rank < client->worker_count; rank++)
        flush_output(client, rank);
    client->listener.ended(client->listener.context, status, error);
}

static void take_news(void *context, const void *message)
{
    struct client *client = context;
    const JobNews *news = message;
    if (news->kind_case == JOB_NEWS__KIND_EVENTS)
        take_events(client, news->events);
    else if (news->kind_case == JOB_NEWS__KIND_OUTPUT && news->output->actor->worker < client->worker_count)
        take_output(client, news->output->actor->worker, news->output->text);
    else if (news->kind_case == JOB_NEWS__KIND_OUTCOME)
        end(client, status_from_wire(news->outcome->status), news->outcome->error);
}

static void end_on_failure(void *context, enum status status, const char *why)
{
    struct error err;
    error_format(&err, "%s%s", status == STATUS_BROKEN ? "lost the scheduler: " : "", why);
    if (status != STATUS_OK)
        end(context, status, err.message);
}

static void send_cancellation(struct client *client)
{
    client->cancellation.job = client->job.id;
    if (client->accepted && *client->cancellation.reason)
        call_once(client, "Cancel", &client->cancellation, NULL); /* the watch tells how it went */
}

static void take_id(void *context, const void *message)
{
    struct client *client = context;
    client->accepted = true;
    client->job.id = ((const JobId *)message)->id;
    call_once(client, "Watch", &client->job,
              &(struct stream_handler){.message = take_news, .closed = end_on_failure});
    send_cancellation(client);
}

struct client *client_submit(struct loop *loop, const struct contact *contact, const JobSpec *job,
                             const struct job_listener *listener)
{
    struct client *client = memory_new(1, sizeof *client);
    *client = (struct client){
        .channel = channel_create(loop, contact, &scheduler__descriptor),
        .listener = *listener,
        .job = JOB_ID__INIT,
        .cancellation = CANCELLATION__INIT,
        .outputs = memory_new((size_t)job->workers, sizeof *client->outputs),
        .worker_count = (size_t)job->workers,
    };
    call_once(client, "Submit", job, &(struct stream_handler){.message = take_id, .closed = end_on_failure});
    return client;
}

void client_cancel(struct client *client, const char *reason, int64_t grace_ms)
{
    client->cancellation.reason = (char *)reason;
    client->cancellation.grace_ms = grace_ms;
    send_cancellation(client);
}

void client_destroy(struct client *client)
{
    if (!client)
        return;

    for (size_t rank = 0; rank < client->worker_count; rank++)
        text_free(&client->outputs[rank]);
    free(client->outputs);
    text_free(&client->event);
    channel_destroy(client->channel);
    free(client);
}
