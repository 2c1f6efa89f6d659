#include "base/crash_context.h"
#include "base/signals.h"
#include "base/spelling.h"
#include "rpc/proto/message.h"
#include "worker/actor/host.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void actor_enqueue(struct actor *actor, struct caller *caller, uint64_t id, const char *method,
                   struct text argument)
{
    struct invocation *invocation = *actor->last = memory_new(1, sizeof *invocation);
    *invocation = (struct invocation){NULL, caller, id, string_copy(method), argument};
    actor->last = &invocation->next;
    if (caller)
        caller->references++;
}

void actor_interrupt(struct actor *actor, const void *note, size_t size)
{
    typedef troupe_status(*interrupt_hook) TROUPE_ARGS_NOTE;
    interrupt_hook interrupt = actor->is_initialized
                                   ? (interrupt_hook)actor->plugin.table.hooks[TROUPE_ID_interrupt].function
                                   : NULL;
    if (interrupt)
        interrupt(actor->plugin.self, note, size);
}

void actor_stop(struct actor *actor)
{
    if (!actor->is_stopping)
        actor_interrupt(actor, NULL, 0);
    actor->is_stopping = actor->library.client.is_abandoned = true;
}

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
        timer_start(actor->loop, &actor->dying, WAIT_FOR_NODE_MS, die_unless_stopping, actor);
    }
}

/* What methods can call */

struct actor *actor_of(troupe_request *request)
{
    return CONTAINER_OF(request, struct actor, request);
}

uint32_t actor_worker(const struct actor *actor)
{
    return actor->settings->worker;
}

troupe_status actor_conclude(troupe_request *request, enum status status, const struct error *err)
{
    actor_of(request)->conclusion = status;
    return status == STATUS_OK ? TROUPE_OK : troupe_fail(request, "%s", err->message);
}

static void fail(troupe_call *call, const char *format, va_list arguments)
{
    call_result_vfail(&CONTAINER_OF(call, struct actor, request.call)->call_result, format, arguments);
}

static void add_to_result(troupe_request *request, const void *bytes, size_t size)
{
    struct actor *actor = actor_of(request);
    if (size > FRAMES_MOST_BYTES - actor->result.length)
        call_result_fail(&actor->call_result, "its result is over the limit of %s",
                         phrase_bytes(FRAMES_MOST_BYTES).string);
    else
        text_append(&actor->result, bytes, size);
}

static troupe_cluster *own_cluster(troupe_request *request)
{
    return &actor_of(request)->library.handle;
}

/* Running them */

static void report_option(void *context, const char *option, const char *why)
{
    struct text *diagnostics = context;
    text_printf(diagnostics, "%s%s%s%s", diagnostics->length ? "; " : "", option ? option : "",
                option ? ": " : "", why);
}

static enum status create_instance(struct actor *actor, struct error *err)
{
    const PluginSpec *spec = actor->spec;
    enum status status = spec ? plugin_load(spec->plugin, &plugin_kind_actor, &actor->plugin, err)
                              : plugin_adopt(actor->settings->class, &plugin_kind_actor, &actor->plugin, err);
    if (status != STATUS_OK)
        return status;

    struct text diagnostics = {0};
    size_t count = spec ? spec->n_options : 0;
    struct plugin_option *items = memory_new(count, sizeof *items);
    for (size_t i = 0; i < count; i++)
        items[i] = (struct plugin_option){spec->options[i]->name, spec->options[i]->values,
                                          spec->options[i]->n_values, false};
    if (!plugin_create(&actor->plugin,
                       &(struct plugin_options){items, count, report_option, &diagnostics, NULL}))
        status =
            error_set(err, STATUS_INVALID, "%s: %s", actor->plugin.title.string, text_string(&diagnostics));
    free(items);
    text_free(&diagnostics);
    return status;
}

static enum status initialize(struct actor *actor, const struct invocation *invocation, struct error *err)
{
    ActorInit *init = *invocation->method
                          ? NULL
                          : message_unpack(&actor_init__descriptor, message_bytes(&invocation->argument));
    actor->spec = init && init->plugin ? message_copy(init->plugin) : NULL;
    loop_unlock(actor->loop);
    enum status status = create_instance(actor, err);
    loop_lock(actor->loop);

    actor->is_initialized = status == STATUS_OK;
    if (status == STATUS_OK && init)
        status = callers_listen(actor, init, &actor->result, err);
    message_free(init);
    return status;
}

static enum status find_method(const struct plugin *plugin, const char *name, const troupe_hook **out,
                               struct error *err)
{
    const troupe_plugin *entry = plugin->entry;
    for (*out = entry->hooks; *out < entry->hooks + entry->hook_count; ++*out)
        if (hook_method_name(*out) && strcmp(hook_method_name(*out), name) == 0)
            return STATUS_OK;

    struct spelling spelling = {.typed = name};
    for (uint32_t i = 0; i < entry->hook_count; i++)
        if (hook_method_name(&entry->hooks[i]))
            spelling_offer(&spelling, hook_method_name(&entry->hooks[i]));
    error_format(err, "%s has no method %s", plugin->title.string, phrase_quoted(name).string);
    spelling_advise(&spelling, "methods", err);
    return STATUS_FAILED;
}

static enum status run_method(struct actor *actor, const struct invocation *invocation, struct error *err)
{
    typedef troupe_status(*method_hook) TROUPE_ARGS_METHOD;
    static const troupe_request_api api = {add_to_result, own_cluster};
    const troupe_hook *method;
    enum status status = find_method(&actor->plugin, invocation->method, &method, err);
    if (status != STATUS_OK)
        return status;

    actor->request =
        (troupe_request){{fail}, &api, text_string(&invocation->argument), invocation->argument.length};
    actor->conclusion = STATUS_OK;
    loop_unlock(actor->loop);
    if (actor->spec)
        crash_context_enter(actor->plugin.title.string, method->name);
    troupe_status returned = ((method_hook)method->function)(actor->plugin.self, &actor->request);
    crash_context_leave();
    loop_lock(actor->loop);

    status = call_result_take(&actor->call_result, returned, err);
    if (actor->conclusion != STATUS_OK)
        return actor->conclusion;
    return status == STATUS_OK ? status
                               : error_wrap(err, status, "%s: %s", actor->plugin.title.string, method->name);
}

static void answer(struct actor *actor, const struct invocation *invocation)
{
    struct error err;
    bool is_init = !actor->is_initialized && !*invocation->method;
    enum status status = actor->is_initialized ? STATUS_OK : initialize(actor, invocation, &err);
    if (status == STATUS_OK && !is_init)
        status = run_method(actor, invocation, &err);

    ActorReply reply = ACTOR_REPLY__INIT;
    reply.id = invocation->id;
    reply.status = (int32_t)status;
    reply.error = status == STATUS_OK ? reply.error : err.message;
    reply.result = status == STATUS_OK ? message_bytes(&actor->result)
                                       : (ProtobufCBinaryData){strlen(err.message), (uint8_t *)err.message};
    if (invocation->caller)
        caller_reply(invocation->caller, reply.result, status != STATUS_OK);
    else
        outbox_reply(actor, &reply);
    text_free(&actor->result);
}

static void drop_first(struct actor *actor)
{
    struct invocation *invocation = actor->first;
    actor->first = invocation->next;
    actor->last = actor->first ? actor->last : &actor->first;
    if (invocation->caller)
        caller_release(invocation->caller);
    free(invocation->method);
    text_free(&invocation->argument);
    free(invocation);
}

static bool has_work(void *context)
{
    const struct actor *actor = context;
    return actor->first || actor->is_stopping;
}

static void serve(struct actor *actor)
{
    library_open(&actor->library, actor->loop, &actor->settings->contact);
    actor->library.is_borrowed = true;
    outbox_open(actor);
    while (loop_await(actor->loop, has_work, actor, LOOP_FOR_EVER) && !actor->is_stopping) {
        answer(actor, actor->first);
        drop_first(actor);
    }

    actor->is_initialized = false;
    actor->watchdog = NULL;
    loop_unlock(actor->loop);
    plugin_destroy(&actor->plugin);
    loop_lock(actor->loop);

    outbox_close(actor);
    server_destroy(actor->server);
    library_close(&actor->library);
    while (actor->first)
        drop_first(actor);
    message_free(actor->spec);
}

enum status actor_serve(const struct actor_settings *settings, struct error *err)
{
    struct actor actor = {.settings = settings, .last = &actor.first};
    enum status status = signals_catch(SIGNALS_OF_SERVICE, &actor.signals, err);
    if (status == STATUS_OK)
        status = loop_create(&actor.loop, err);
    if (status == STATUS_OK)
        status = watch_start(actor.loop, actor.signals, take_signal, &actor, NULL, err);
    if (status == STATUS_OK)
        status = loop_attend(actor.loop, err);
    if (status == STATUS_OK)
        serve(&actor);
    loop_destroy(actor.loop);
    return status;
}
