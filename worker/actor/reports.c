/* An actor's stream to the scheduler. Records are sent in batches, because every message wakes other
 * processes on cores that training wants. */
#include "base/clock.h"
#include "base/numbers.h"
#include "base/stack_trace.h"
#include "rpc/client/download.h"
#include "rpc/proto/message.h"
#include "worker/actor/host.h"

#include <signal.h>
#include <stdio.h>
#include <unistd.h>

enum { BATCH_DELAY_MS = 50, MAX_BATCH_BYTES = 256 << 10, CLOSE_TIMEOUT_MS = 300000 };
enum { IN_FLIGHT_BYTES = 8 << 20, MAX_WAITING_BYTES = 16 << 20 };

bool reports_are_cut_off(const struct actor *actor)
{
    return actor->stream && !reliable_stream_is_up(actor->stream);
}

static bool has_room(void *context)
{
    const struct actor *actor = context;
    return !actor->stream || reliable_stream_backlog(actor->stream) < MAX_WAITING_BYTES ||
           (actor->is_stopping && reports_are_cut_off(actor));
}

/* Bulk data keeps to a smaller bound, so that other reports do not queue behind it. */
static bool has_room_for_bulk(void *context)
{
    const struct actor *actor = context;
    return !actor->stream || reports_are_cut_off(actor) ||
           reliable_stream_backlog(actor->stream) < IN_FLIGHT_BYTES;
}

/* Training pauses, so that nothing is lost and memory does not grow. */
static void await_room(struct actor *actor)
{
    if (!has_room(actor) && reports_are_cut_off(actor))
        fprintf(stderr, "troupe: %s are waiting for the scheduler, so this worker waits too\n",
                format_bytes(MAX_WAITING_BYTES).string);
    loop_await(actor->loop, has_room, actor, LOOP_FOR_EVER);
}

static void send_batch(void *context)
{
    struct actor *actor = context;
    timer_stop(actor->loop, &actor->batch_timer);
    if (actor->stream && actor->batch.length > 0)
        reliable_stream_send(actor->stream, &actor->batch);
    text_free(&actor->batch);
}

void actor_publish(struct actor *actor, Record *record)
{
    ActorReport report = ACTOR_REPORT__INIT;
    report.records = &record;
    report.n_records = 1;

    loop_lock(actor->loop);
    await_room(actor);
    if (actor->batch.length == 0)
        timer_start(actor->loop, &actor->batch_timer, BATCH_DELAY_MS, send_batch, actor);
    message_pack(&report, &actor->batch);
    if (actor->batch.length >= MAX_BATCH_BYTES)
        send_batch(actor);
    loop_unlock(actor->loop);
}

/* Returns its number. */
static uint64_t send_report(struct actor *actor, const ActorReport *report)
{
    message_pack(report, &actor->batch);
    uint64_t number = actor->stream ? reliable_stream_send(actor->stream, &actor->batch) : 0;
    send_batch(actor);
    return number;
}

void actor_report(struct actor *actor, const ActorReport *report)
{
    loop_lock(actor->loop);
    send_report(actor, report);
    loop_unlock(actor->loop);
}

void reports_reply(struct actor *actor, const ActorReply *reply)
{
    message_free(actor->reply);
    ActorReport report = ACTOR_REPORT__INIT;
    report.kind_case = ACTOR_REPORT__KIND_REPLY;
    report.reply = actor->reply = message_copy(reply);
    actor->reply_number = send_report(actor, &report);
}

static bool send_file(struct actor *actor, const FileChunk *whole, bool waits_for_scheduler)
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
        loop_await(actor->loop, has_room_for_bulk, actor, LOOP_FOR_EVER);
        bool goes = waits_for_scheduler || !reports_are_cut_off(actor);
        if (goes) {
            await_room(actor);
            send_report(actor, &report);
            actor->progress++;
        }
        loop_unlock(actor->loop);
        if (left == 0 || !goes)
            return goes;
    }
}

void actor_send_file(struct actor *actor, const FileChunk *whole)
{
    send_file(actor, whole, true);
}

bool actor_offer_file(struct actor *actor, const FileChunk *whole)
{
    return send_file(actor, whole, false);
}

static bool is_empty(void *context)
{
    const struct actor *actor = context;
    return !actor->stream || reliable_stream_backlog(actor->stream) == 0;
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
    bool has_stream = actor->stream != NULL;
    loop_unlock(actor->loop);
    return has_stream ? STATUS_OK : error_set(err, STATUS_BROKEN, "lost the scheduler");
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

/* The scheduler answers every heartbeat. If it is frozen, or its machine is gone, gRPC would take half a
 * minute to find out. This counts heartbeats and not time, since we may have been frozen ourselves. */
static void check_scheduler(struct actor *actor)
{
    enum { MAX_UNANSWERED = 5, MIN_SILENCE_MS = 3000 };
    if (actor->stream && !contact_is_private(&actor->settings->contact) &&
        actor->unanswered >= MAX_UNANSWERED &&
        actor->unanswered * actor->settings->heartbeat_ms >= MIN_SILENCE_MS)
        reliable_stream_reconnect(actor->stream, "the scheduler does not answer");
    actor->unanswered++;
}

static void send_heartbeat(void *context)
{
    struct actor *actor = context;
    check_scheduler(actor);
    ActorReport *report = message_create(&actor_report__descriptor);
    report->progress = actor->progress;
    if (actor->handlers.heartbeat)
        actor->handlers.heartbeat(actor->handlers.context, report, reports_are_cut_off(actor));
    if (actor->is_first_taken && !actor->first->caller)
        activity_measure(&actor->meter, actor->calling_thread, report);
    else
        report->activity = ACTIVITY__ACTIVITY_WAITING;
    if (actor->stream)
        reliable_stream_try(actor->stream, report);
    message_free(report);
    timer_start(actor->loop, &actor->heartbeat_timer, actor->settings->heartbeat_ms, send_heartbeat, actor);
}

static void send_hello(void *context, struct stream *stream)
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

/* A program that has no call in hand is waiting for one, or has replied and is on its way out. */
static void stop_program(struct actor *actor, int signal)
{
    if (signal && actor->is_first_taken && !actor->is_stopping)
        kill(getpid(), signal);
    actor_stop(actor);
}

static void die_stalled(const struct actor *actor)
{
    fprintf(stderr,
            "troupe: this worker is evicted, since it makes no progress. Its stack, innermost first:\n");
    stack_trace_print(actor->calling_thread);
    raise(SIGKILL);
}

static void take_order(void *context, const void *message)
{
    struct actor *actor = context;
    const ActorOrder *order = message;
    actor->unanswered = 0;
    if (order->kind_case == ACTOR_ORDER__KIND_INTERRUPT) {
        actor_interrupt(actor, order->interrupt.len > 0 ? (void *)order->interrupt.data : "",
                        order->interrupt.len);
    } else if (order->kind_case == ACTOR_ORDER__KIND_STOP) {
        stop_program(actor, order->stop);
    } else if (order->kind_case == ACTOR_ORDER__KIND_SIGNAL) {
        kill(getpid(), order->signal);
    } else if (order->kind_case == ACTOR_ORDER__KIND_IS_STALLED) {
        die_stalled(actor);
    } else if (order->kind_case == ACTOR_ORDER__KIND_CALL && order->call->id > actor->latest_call) {
        struct text argument = {0};
        text_append(&argument, order->call->argument.data, order->call->argument.len);
        actor_enqueue(actor, NULL, order->call->id, order->call->method, argument);
        actor->latest_call = order->call->id;
    } else if (order->kind_case == ACTOR_ORDER__KIND__NOT_SET) {
        reliable_stream_acknowledge(actor->stream, order->acknowledged);
        actor->acknowledged =
            order->acknowledged > actor->acknowledged ? order->acknowledged : actor->acknowledged;
        actor->next_record = order->next_record;
        actor->formed = order->formed;
    }
}

static void take_end(void *context, enum status status, const char *why)
{
    struct actor *actor = context;
    if (status == STATUS_FAILED) /* otherwise the scheduler or the node says what became of the job */
        fprintf(stderr, "troupe: the scheduler refused this worker: %s\n", why);
    reliable_stream_close(actor->stream);
    actor->stream = NULL;
    actor_stop(actor);
}

/* While the scheduler is away, it is for the node to say when to give up. */
void reports_open(struct actor *actor)
{
    int64_t timeout_ms = contact_is_private(&actor->settings->contact) ? 0 : INT64_MAX;
    struct reliable_stream_settings settings = {"Actor",    timeout_ms,        timeout_ms,      send_hello,
                                                take_order, .ended = take_end, .context = actor};
    actor->stream = reliable_stream_open(actor->loop, &actor->settings->contact, &settings);
    send_heartbeat(actor);
}

void reports_close(struct actor *actor)
{
    send_batch(actor);
    loop_await(actor->loop, is_empty, actor, clock_milliseconds() + CLOSE_TIMEOUT_MS);
    timer_stop(actor->loop, &actor->heartbeat_timer);
    reliable_stream_close(actor->stream);
    actor->stream = NULL;
    message_free(actor->reply);
}
