#include "base/crash_context.h"
#include "base/signals.h"
#include "base/thread.h"
#include "rpc/proto/message.h"
#include "worker/actor/host.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void die_unless_stopping(void *context)
{
    struct actor *actor = context;
    if (actor->is_stopping || crash_context_own()->is_told_to_stop) {
        actor_stop(actor);
    } else {
        signal(actor->outside_signal, SIG_DFL);
        raise(actor->outside_signal);
    }
}

/* Only the node may ask for an orderly stop. Anyone else's signal kills us in the usual way, so that the node
 * reports it as the cause. But a batch system signals every process, and then the node's request soon
 * follows. */
static void take_signal(void *context)
{
    enum { WAIT_FOR_NODE_MS = 2000 };
    struct actor *actor = context;
    pid_t sender;
    int caught = signals_next(actor->signals, &sender);
    if (caught && sender == getppid()) {
        actor_stop(actor);
    } else if (caught && !actor->outside_signal) {
        actor->outside_signal = caught;
        timer_start(actor->loop, &actor->signal_timer, WAIT_FOR_NODE_MS, die_unless_stopping, actor);
    }
}

static void take_programs_signal(void *context)
{
    struct actor *actor = context;
    int caught = signals_next(actor->signals, NULL);
    if (caught == SIGTERM)
        actor_stop(actor);
    else if (caught == SIGUSR1)
        actor->is_warned = true;
}

bool actor_take_warning(struct actor *actor)
{
    return atomic_exchange(&actor->is_warned, false);
}

enum status actor_open(const struct actor_settings *settings, struct actor **out, struct error *err)
{
    struct actor *actor = memory_new(1, sizeof *actor);
    *actor = (struct actor){.settings = settings, .last = &actor->first};
    enum status status = signals_catch(settings->is_in_program ? SIGNALS_OF_PROGRAM : SIGNALS_OF_SERVICE,
                                       &actor->signals, err);
    if (status == STATUS_OK)
        status = loop_create(&actor->loop, err);
    if (status == STATUS_OK)
        status = watch_start(actor->loop, actor->signals,
                             settings->is_in_program ? take_programs_signal : take_signal, actor, NULL, err);
    if (status == STATUS_OK)
        status = loop_start_background(actor->loop, err);
    if (status != STATUS_OK) {
        loop_destroy(actor->loop);
        free(actor);
        return status;
    }

    library_open(&actor->library, actor->loop, &settings->contact);
    actor->library.is_borrowed = true;
    reports_open(actor);
    loop_unlock(actor->loop);
    *out = actor;
    return STATUS_OK;
}

void actor_close(struct actor *actor)
{
    if (!actor)
        return;

    loop_lock(actor->loop);
    reports_close(actor);
    server_destroy(actor->server);
    library_close(&actor->library);
    while (actor->first)
        actor_dequeue(actor);
    loop_destroy(actor->loop);
    free(actor);
}

static bool has_work(void *context)
{
    const struct actor *actor = context;
    return actor->first || actor->is_stopping;
}

bool actor_next_call(struct actor *actor, struct actor_call *out)
{
    loop_lock(actor->loop);
    if (actor->is_first_taken)
        actor_dequeue(actor);

    bool has_call = loop_await(actor->loop, has_work, actor, LOOP_FOR_EVER) && !actor->is_stopping;
    if (has_call)
        *out = (struct actor_call){actor->first->id, actor->first->method,
                                   text_string(&actor->first->argument), actor->first->argument.length};
    actor->is_first_taken = has_call;
    actor->calling_thread = thread_id();
    loop_unlock(actor->loop);
    return has_call;
}

static bool has_work_or_outage(void *context)
{
    return has_work(context) || reports_are_cut_off(context);
}

bool actor_await_outage(struct actor *actor)
{
    loop_lock(actor->loop);
    loop_await(actor->loop, has_work_or_outage, actor, LOOP_FOR_EVER);
    bool is_outage = !has_work(actor);
    loop_unlock(actor->loop);
    return is_outage;
}

void actor_resume_call(struct actor *actor, uint64_t id)
{
    struct queued_call *call = memory_new(1, sizeof *call);
    loop_lock(actor->loop);
    *call = (struct queued_call){actor->first, .id = id};
    actor->last = actor->first ? actor->last : &call->next;
    actor->first = call;
    actor->is_first_taken = true;
    loop_unlock(actor->loop);
}

void actor_reply(struct actor *actor, enum status status, const struct text *result, const struct error *err)
{
    ActorReply reply = ACTOR_REPLY__INIT;
    reply.status = (int32_t)status;
    reply.error = status == STATUS_OK ? reply.error : (char *)err->message;
    reply.result = result ? message_bytes(result) : reply.result;
    ProtobufCBinaryData failure = {strlen(reply.error), (uint8_t *)reply.error};

    loop_lock(actor->loop);
    reply.id = actor->first->id;
    if (actor->first->caller)
        caller_reply(actor->first->caller, status == STATUS_OK ? reply.result : failure, status != STATUS_OK);
    else
        reports_reply(actor, &reply);
    actor_dequeue(actor);
    loop_unlock(actor->loop);
}

void actor_set_handlers(struct actor *actor, struct actor_handlers handlers)
{
    loop_lock(actor->loop);
    actor->handlers = handlers;
    loop_unlock(actor->loop);
}

bool actor_is_cut_off(struct actor *actor)
{
    loop_lock(actor->loop);
    bool is_cut_off = reports_are_cut_off(actor);
    loop_unlock(actor->loop);
    return is_cut_off;
}

bool actor_has_private_scheduler(const struct actor *actor)
{
    return contact_is_private(&actor->settings->contact);
}

uint32_t actor_worker(const struct actor *actor)
{
    return actor->settings->worker;
}

struct library *actor_library(struct actor *actor)
{
    return &actor->library;
}
