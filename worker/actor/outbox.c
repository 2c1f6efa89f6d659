/* An actor's line to the scheduler. Records wait a moment for company: every message wakes other processes,
 * on cores that training wants. */
#include "base/clock.h"
#include "base/numbers.h"
#include "rpc/client/download.h"
#include "rpc/proto/message.h"
#include "worker/actor/host.h"

#include <stdio.h>
#include <unistd.h>

enum { LINGER_MS = 50, MOST_BATCH_BYTES = 256 << 10, FAREWELL_MS = 300000 };
enum { IN_FLIGHT_BYTES = 8 << 20, MOST_SPOOLED_BYTES = 256 << 20 };

static void send_batch(void *context)
{
    struct actor *actor = context;
    timer_stop(actor->loop, &actor->linger);
    if (actor->line && actor->batch.length > 0)
        reliable_stream_send(actor->line, &actor->batch);
    text_free(&actor->batch);
}

void actor_publish(struct actor *actor, Record *record)
{
    ActorReport report = ACTOR_REPORT__INIT;
    report.records = &record;
    report.n_records = 1;

    loop_lock(actor->loop);
    if (actor->batch.length == 0)
        timer_start(actor->loop, &actor->linger, LINGER_MS, send_batch, actor);
    message_pack(&report, &actor->batch);
    if (actor->batch.length >= MOST_BATCH_BYTES)
        send_batch(actor);
    loop_unlock(actor->loop);
}

/* Returns its number. */
static uint64_t send_report(struct actor *actor, const ActorReport *report)
{
    message_pack(report, &actor->batch);
    uint64_t number = actor->line ? reliable_stream_send(actor->line, &actor->batch) : 0;
    send_batch(actor);
    return number;
}

void actor_report(struct actor *actor, const ActorReport *report)
{
    loop_lock(actor->loop);
    send_report(actor, report);
    loop_unlock(actor->loop);
}

void outbox_reply(struct actor *actor, const ActorReply *reply)
{
    message_free(actor->reply);
    ActorReport report = ACTOR_REPORT__INIT;
    report.kind_case = ACTOR_REPORT__KIND_REPLY;
    report.reply = actor->reply = message_copy(reply);
    actor->reply_number = send_report(actor, &report);
}

static bool has_room(void *context)
{
    const struct actor *actor = context;
    return !actor->line || !reliable_stream_is_up(actor->line) ||
           reliable_stream_backlog(actor->line) < IN_FLIGHT_BYTES;
}

void actor_send_file(struct actor *actor, const FileChunk *whole)
{
    FileChunk chunk = *whole;
    ActorReport report = ACTOR_REPORT__INIT;
    report.kind_case = ACTOR_REPORT__KIND_FILE;
    report.file = &chunk;

    for (size_t left = whole->data.len;; chunk.data.data += chunk.data.len, chunk.offset += chunk.data.len) {
        chunk.data.len = size_min(left, STREAM_CHUNK_BYTES);
        left -= chunk.data.len;
        chunk.last = whole->last && left == 0;
        loop_lock(actor->loop);
        loop_await(actor->loop, has_room, actor, LOOP_FOR_EVER);
        send_report(actor, &report);
        actor->progress++;
        loop_unlock(actor->loop);
        if (left == 0)
            return;
    }
}

bool actor_offer_file(struct actor *actor, const char *name, ProtobufCBinaryData bytes)
{
    loop_lock(actor->loop);
    bool fits = actor->line && (reliable_stream_is_up(actor->line) ||
                                reliable_stream_backlog(actor->line) + bytes.len <= MOST_SPOOLED_BYTES);
    loop_unlock(actor->loop);

    FileChunk chunk = FILE_CHUNK__INIT;
    chunk.name = (char *)name;
    chunk.data = bytes;
    chunk.last = true;
    if (fits)
        actor_send_file(actor, &chunk);
    return fits;
}

static bool is_empty(void *context)
{
    const struct actor *actor = context;
    return !actor->line || reliable_stream_backlog(actor->line) == 0;
}

static bool is_empty_or_stopping(void *context)
{
    return is_empty(context) || ((const struct actor *)context)->is_stopping;
}

enum status actor_flush(struct actor *actor, struct error *err)
{
    loop_lock(actor->loop);
    send_batch(actor);
    loop_await(actor->loop, is_empty_or_stopping, actor, LOOP_FOR_EVER);
    bool has_line = actor->line != NULL;
    loop_unlock(actor->loop);
    return has_line ? STATUS_OK : error_set(err, STATUS_BROKEN, "lost the scheduler");
}

uint64_t actor_acknowledged(struct actor *actor, uint64_t generation)
{
    loop_lock(actor->loop);
    uint64_t next = actor->formed >= generation ? actor->next_record : 0;
    loop_unlock(actor->loop);
    return next;
}

enum status actor_download_checkpoint(struct actor *actor, const char *name, const char *destination,
                                      struct error *err)
{
    FileQuery query = FILE_QUERY__INIT;
    query.source = FILE_SOURCE__CHECKPOINTS;
    query.job = actor->settings->job;
    query.folder = (char *)name;
    loop_lock(actor->loop);
    enum status status = client_download_folder(&actor->library.client, &query, destination, err);
    loop_unlock(actor->loop);
    return status;
}

void actor_set_watchdog(struct actor *actor, void (*watchdog)(void *self, ActorReport *heartbeat))
{
    loop_lock(actor->loop);
    actor->watchdog = watchdog;
    loop_unlock(actor->loop);
}

static void beat(void *context)
{
    struct actor *actor = context;
    ActorReport *report = message_create(&actor_report__descriptor);
    report->progress = actor->progress;
    if (actor->watchdog)
        actor->watchdog(actor->plugin.self, report);
    if (actor->line)
        reliable_stream_try(actor->line, report);
    message_free(report);
    timer_start(actor->loop, &actor->heart, actor->settings->heartbeat_ms, beat, actor);
}

static void greet(void *context, struct stream *stream)
{
    const struct actor *actor = context;
    ActorId id = ACTOR_ID__INIT;
    id.job = actor->settings->job;
    id.worker = actor->settings->worker;
    ActorHello hello = ACTOR_HELLO__INIT;
    hello.actor = &id;
    hello.pid = getpid();
    hello.reply = actor->reply_number <= actor->acknowledged ? actor->reply : NULL;

    ActorReport report = ACTOR_REPORT__INIT;
    report.kind_case = ACTOR_REPORT__KIND_HELLO;
    report.hello = &hello;
    stream_send(stream, &report);
}

static void take_order(void *context, const void *message)
{
    struct actor *actor = context;
    const ActorOrder *order = message;
    if (order->kind_case == ACTOR_ORDER__KIND_INTERRUPT) {
        actor_interrupt(actor, order->interrupt.len > 0 ? (void *)order->interrupt.data : "",
                        order->interrupt.len);
    } else if (order->kind_case == ACTOR_ORDER__KIND_CALL && order->call->id > actor->latest_call) {
        struct text argument = {0};
        text_append(&argument, order->call->argument.data, order->call->argument.len);
        actor_enqueue(actor, NULL, order->call->id, order->call->method, argument);
        actor->latest_call = order->call->id;
    } else if (order->kind_case == ACTOR_ORDER__KIND__NOT_SET) {
        reliable_stream_acknowledge(actor->line, order->acknowledged);
        actor->acknowledged =
            order->acknowledged > actor->acknowledged ? order->acknowledged : actor->acknowledged;
        actor->next_record = order->next_record;
        actor->formed = order->formed;
    }
}

static void lose_line(void *context, enum status status, const char *why)
{
    (void)status, (void)why; /* the scheduler or the node says what became of the job */
    struct actor *actor = context;
    reliable_stream_close(actor->line);
    actor->line = NULL;
    actor_stop(actor);
}

/* While the scheduler is away, it is for the node to say when to give up. */
void outbox_open(struct actor *actor)
{
    int64_t patience = contact_is_private(&actor->settings->contact) ? 0 : INT64_MAX;
    struct reliable_stream_settings settings = {"Actor",    patience,           patience,        greet,
                                                take_order, .ended = lose_line, .context = actor};
    actor->line = reliable_stream_open(actor->loop, &actor->settings->contact, &settings);
    beat(actor);
}

void outbox_close(struct actor *actor)
{
    send_batch(actor);
    loop_await(actor->loop, is_empty, actor, clock_milliseconds() + FAREWELL_MS);
    timer_stop(actor->loop, &actor->heart);
    reliable_stream_close(actor->line);
    actor->line = NULL;
    message_free(actor->reply);
}
