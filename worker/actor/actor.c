#include "worker/actor/actor.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/signals.h"
#include "rpc/proto/message.h"
#include "rpc/transport/channel.h"
#include "worker/actor/outbox.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct actor {
    const struct actor_settings *settings;
    void *self;
    struct loop *loop;
    struct outbox outbox;
    int signals;
    bool line_closed, methods_done; /* the loop's thread ends when both are true */
    enum status status;
    struct error *err;

    pthread_mutex_t lock; /* over the rest */
    pthread_cond_t news;
    ActorCall **calls;
    size_t call_count, next_call;
    bool is_stopping;
};

/* The loop's thread */

static void stop(struct actor *actor)
{
    pthread_mutex_lock(&actor->lock);
    actor->is_stopping = true;
    pthread_cond_signal(&actor->news);
    pthread_mutex_unlock(&actor->lock);
    actor->settings->class->interrupt(actor->self);
}

static void take_call(void *context, const void *message)
{
    struct actor *actor = context;
    pthread_mutex_lock(&actor->lock);
    *APPEND(actor->calls, actor->call_count) = message_copy(message);
    pthread_cond_signal(&actor->news);
    pthread_mutex_unlock(&actor->lock);
}

/* Only the node may ask for an orderly stop. Anyone else's signal kills us in the usual way, so that
 * the node reports it as the cause. */
static void take_signal(void *context)
{
    struct actor *actor = context;
    pid_t sender;
    int caught = signals_next(actor->signals, &sender);
    if (caught && sender == getppid()) {
        stop(actor);
    } else if (caught) {
        signal(caught, SIG_DFL);
        raise(caught);
    }
}

static void drained(void *context)
{
    struct actor *actor = context;
    outbox_drained(&actor->outbox);
}

static void closed(void *context, enum status status, const char *why)
{
    struct actor *actor = context;
    if (status != STATUS_OK && !actor->methods_done)
        actor->status = error_set(actor->err, STATUS_FAILED, "lost the scheduler: %s", why);
    actor->line_closed = true;
    outbox_closed(&actor->outbox);
    stop(actor);
    if (actor->methods_done)
        loop_stop(actor->loop);
}

/* The scheduler closes the line once it has read everything, so nothing is lost by our exit. */
static void say_goodbye(void *context)
{
    struct actor *actor = context;
    actor->methods_done = true;
    outbox_finish(&actor->outbox);
    if (actor->line_closed)
        loop_stop(actor->loop);
}

static void *run_loop(void *context)
{
    loop_run(context);
    return NULL;
}

/* The methods' thread */

void actor_publish(struct actor *actor, Record *record)
{
    record->time = clock_unix_microseconds();
    ActorReport report = ACTOR_REPORT__INIT;
    report.records = &record;
    report.n_records = 1;
    outbox_put(&actor->outbox, &report);
}

void actor_send_chunk(struct actor *actor, FileChunk *chunk)
{
    ActorReport report = ACTOR_REPORT__INIT;
    report.kind_case = ACTOR_REPORT__KIND_FILE;
    report.file = chunk;
    outbox_put(&actor->outbox, &report);
}

/* NULL once the actor is stopping. The actor keeps the call. */
static const ActorCall *await_call(struct actor *actor)
{
    pthread_mutex_lock(&actor->lock);
    while (!actor->is_stopping && actor->next_call == actor->call_count)
        pthread_cond_wait(&actor->news, &actor->lock);
    const ActorCall *call = actor->is_stopping ? NULL : actor->calls[actor->next_call++];
    pthread_mutex_unlock(&actor->lock);
    return call;
}

static enum status run_call(struct actor *actor, const ActorCall *call, struct text *result,
                            struct error *err)
{
    const struct actor_method *method = actor->settings->class->methods;
    while (method->name && strcmp(method->name, call->method) != 0)
        method++;
    if (!method->name)
        return error_set(err, STATUS_FAILED, "%s has no method %s", actor->settings->class->name,
                         call->method);

    void *argument = message_unpack(method->argument, call->argument);
    if (!argument)
        return error_set(err, STATUS_FAILED, "the argument of %s is malformed", call->method);

    enum status status = method->run(actor->self, argument, result, err);
    message_free(argument);
    return status;
}

static void answer(struct actor *actor, const ActorCall *call)
{
    struct error err;
    struct text result = {0};
    Outcome outcome = OUTCOME__INIT;
    outcome.status = (int32_t)run_call(actor, call, &result, &err);
    if (outcome.status != STATUS_OK)
        outcome.error = err.message;

    ActorReply reply = ACTOR_REPLY__INIT;
    reply.outcome = &outcome;
    reply.result = message_bytes(&result);
    ActorReport report = ACTOR_REPORT__INIT;
    report.kind_case = ACTOR_REPORT__KIND_REPLY;
    report.reply = &reply;
    outbox_put(&actor->outbox, &report);
    text_free(&result);
}

static void say_hello(const struct actor_settings *settings, struct stream *stream)
{
    ActorId id = ACTOR_ID__INIT;
    id.job = settings->job;
    id.worker = settings->worker;
    ActorHello hello = ACTOR_HELLO__INIT;
    hello.actor = &id;
    hello.pid = getpid();

    ActorReport report = ACTOR_REPORT__INIT;
    report.kind_case = ACTOR_REPORT__KIND_HELLO;
    report.hello = &hello;
    stream_send(stream, &report);
}

static enum status serve(struct actor *actor, struct error *err)
{
    static const struct stream_handler handler = {.message = take_call, .drained = drained, .closed = closed};
    const struct actor_settings *settings = actor->settings;
    struct channel *channel = channel_create(actor->loop, &settings->contact, &scheduler__descriptor);
    struct stream *stream = channel_call(channel, "Actor", &handler, actor);
    say_hello(settings, stream);
    outbox_open(&actor->outbox, actor->loop, stream, settings->heartbeat_ms);
    actor->self = settings->class->create(actor);

    pthread_t thread;
    int failure = pthread_create(&thread, NULL, run_loop, actor->loop);
    if (!failure) {
        for (const ActorCall *call; (call = await_call(actor));)
            answer(actor, call);
        loop_post(actor->loop, say_goodbye, actor);
        pthread_join(thread, NULL);
    }

    settings->class->destroy(actor->self);
    outbox_free(&actor->outbox);
    channel_destroy(channel);
    return failure ? error_set(err, STATUS_FAILED, "start a thread: %s", strerror(failure)) : actor->status;
}

enum status actor_serve(const struct actor_settings *settings, struct error *err)
{
    struct actor actor = {.settings = settings,
                          .err = err,
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .news = PTHREAD_COND_INITIALIZER};
    enum status status = signals_catch(false, &actor.signals, err);
    if (status == STATUS_OK)
        status = loop_create(&actor.loop, err);
    if (status == STATUS_OK)
        status = watch_start(actor.loop, actor.signals, take_signal, &actor, NULL, err);
    if (status == STATUS_OK)
        status = serve(&actor, err);

    loop_destroy(actor.loop);
    for (size_t i = 0; i < actor.call_count; i++)
        message_free(actor.calls[i]);
    free(actor.calls);
    return status;
}
