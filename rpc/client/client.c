#include "rpc/client/client.h"

#include "base/clock.h"
#include "rpc/client/cluster_file.h"
#include "rpc/proto/message.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum status client_open(struct client *client, const char *file, struct error *err)
{
    *client = (struct client){0};
    enum status status = cluster_file_read(file, &client->contact, err);
    return status == STATUS_OK ? loop_create(&client->loop, err) : status;
}

void client_close(struct client *client)
{
    channel_destroy(client->channel);
    loop_destroy(client->loop);
    *client = (struct client){0};
}

void client_set_token(struct client *client, const char *token)
{
    snprintf(client->contact.token, sizeof client->contact.token, "%s", token);
    if (client->channel)
        channel_set_token(client->channel, token);
}

struct stream *client_tell(struct client *client, const char *method, const void *request,
                           const struct stream_handler *handler, void *context)
{
    if (client->channel && channel_has_failed(client->channel)) {
        channel_destroy(client->channel);
        client->channel = NULL;
    }
    if (!client->channel)
        client->channel = channel_create(client->loop, &client->contact, &scheduler__descriptor);

    struct stream *stream = channel_call(client->channel, method, handler, context);
    if (request) {
        stream_send(stream, request);
        stream_finish(stream, STATUS_OK, "");
    }
    return stream;
}

void exchange_fail(struct exchange *exchange, enum status status)
{
    stream_abandon(exchange->stream);
    exchange->stream = NULL;
    exchange->status = status;
}

void exchange_send_files(struct exchange *exchange, struct file_sender *sender)
{
    enum status status = sender_pump(sender, exchange->stream, &exchange->failure);
    if (status != STATUS_OK)
        exchange_fail(exchange, status);
    else if (sender->is_done)
        stream_finish(exchange->stream, STATUS_OK, "");
}

static void take_reply(void *context, const void *reply)
{
    struct exchange *exchange = context;
    enum status status =
        exchange->take ? exchange->take(exchange->context, reply, &exchange->failure) : STATUS_OK;
    if (status != STATUS_OK)
        exchange_fail(exchange, status);
}

static void take_drained(void *context)
{
    struct exchange *exchange = context;
    if (exchange->drained)
        exchange->drained(exchange->context);
}

static void take_end(void *context, enum status status, const char *why)
{
    struct exchange *exchange = context;
    exchange->stream = NULL;
    exchange->status = status;
    if (status == STATUS_BROKEN)
        contact_explain(&exchange->client->contact, why, &exchange->failure);
    else
        error_format(&exchange->failure, "%s", why);
}

void exchange_start(struct exchange *exchange, struct client *client, const char *method, const void *request)
{
    static const struct stream_handler handler = {
        .message = take_reply, .drained = take_drained, .closed = take_end};
    exchange->client = client;
    exchange->stream = client_tell(client, method, request, &handler, exchange);
}

static bool is_over(void *context)
{
    const struct exchange *exchange = context;
    return !exchange->stream || exchange->client->is_abandoned;
}

enum status exchange_wait(struct exchange *exchange, int64_t deadline, struct error *err)
{
    loop_await(exchange->client->loop, is_over, exchange, deadline);
    if (exchange->stream)
        exchange_fail(exchange, error_set(&exchange->failure, STATUS_INTERRUPTED, "the wait was given up"));
    return exchange->status == STATUS_OK ? STATUS_OK
                                         : error_set(err, exchange->status, "%s", exchange->failure.message);
}

static enum status keep_reply(void *context, const void *reply, struct error *err)
{
    (void)err;
    struct replies *replies = context;
    *APPEND(replies->items, replies->count) = message_copy(reply);
    return STATUS_OK;
}

enum status client_ask(struct client *client, const char *method, const void *request, size_t least,
                       struct replies *out, struct error *err)
{
    *out = (struct replies){0};
    struct exchange exchange = {.take = keep_reply, .context = out};
    exchange_start(&exchange, client, method, request);
    enum status status = exchange_wait(
        &exchange, client->timeout_ms ? clock_milliseconds() + client->timeout_ms : LOOP_FOR_EVER, err);
    return status == STATUS_OK && out->count < least
               ? error_set(err, STATUS_FAILED, "the scheduler gave no answer")
               : status;
}

void replies_free(struct replies *replies)
{
    for (size_t i = 0; i < replies->count; i++)
        message_free(replies->items[i]);
    free(replies->items);
    *replies = (struct replies){0};
}

enum status client_ask_about_job(struct client *client, const char *method, uint32_t job, void **reply,
                                 struct error *err)
{
    JobQuery query = JOB_QUERY__INIT;
    query.job = job;
    struct replies replies;
    enum status status = client_ask(client, method, &query, 1, &replies, err);
    *reply = status == STATUS_OK ? replies.items[--replies.count] : NULL;
    replies_free(&replies);
    return status;
}
