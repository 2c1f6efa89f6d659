#include "worker/actor/methods.h"

#include "base/crash_context.h"
#include "base/spelling.h"
#include "plugins/loader/plugin.h"
#include "rpc/proto/message.h"
#include "worker/actor/host.h"

#include <troupe/actor.h>

#include <stdlib.h>
#include <string.h>

struct instance {
    struct actor *actor;
    ActorInit *init; /* which holds the plugin's options */
    struct plugin plugin;

    /* The call under way. */
    troupe_request request;
    struct call_result call_result;
    struct text result;
};

/* What methods can call */

static struct instance *instance_of(troupe_request *request)
{
    return CONTAINER_OF(request, struct instance, request);
}

static void fail(troupe_call *call, const char *format, va_list arguments)
{
    call_result_vfail(&CONTAINER_OF(call, struct instance, request.call)->call_result, format, arguments);
}

static void add_to_result(troupe_request *request, const void *bytes, size_t size)
{
    struct instance *instance = instance_of(request);
    if (size > FRAMES_MAX_BYTES - instance->result.length)
        call_result_fail(&instance->call_result, "its result is over the limit of %s",
                         format_bytes(FRAMES_MAX_BYTES).string);
    else
        text_append(&instance->result, bytes, size);
}

static troupe_cluster *own_cluster(troupe_request *request)
{
    return &instance_of(request)->actor->library.handle;
}

/* Creating the instance */

static void report_option(void *context, const char *option, const char *why)
{
    struct text *problems = context;
    text_printf(problems, "%s%s%s%s", problems->length ? "; " : "", option ? option : "", option ? ": " : "",
                why);
}

static enum status create_plugin(struct plugin *plugin, const PluginSpec *spec, struct error *err)
{
    enum status status = plugin_load(spec->plugin, &plugin_kind_actor, plugin, err);
    if (status != STATUS_OK)
        return status;

    struct text problems = {0};
    struct plugin_option *items = memory_new(spec->n_options, sizeof *items);
    for (size_t i = 0; i < spec->n_options; i++)
        items[i] = (struct plugin_option){spec->options[i]->name, spec->options[i]->values,
                                          spec->options[i]->n_values, false};
    if (!plugin_create(plugin,
                       &(struct plugin_options){items, spec->n_options, report_option, &problems, NULL}))
        status = error_set(err, STATUS_INVALID, "%s: %s", plugin->title.string, text_string(&problems));
    free(items);
    text_free(&problems);
    return status;
}

static void interrupt(void *context, const void *note, size_t size)
{
    typedef troupe_status(*interrupt_hook) TROUPE_ARGS_NOTE;
    const struct plugin *plugin = context;
    if (plugin->table.hooks[TROUPE_ID_interrupt].function)
        ((interrupt_hook)plugin->table.hooks[TROUPE_ID_interrupt].function)(plugin->self, note, size);
}

/* Its result is the address that clients call. */
static enum status initialize(struct instance *instance, const struct actor_call *call, struct error *err)
{
    struct actor *actor = instance->actor;
    instance->init =
        message_unpack(&actor_init__descriptor, (ProtobufCBinaryData){call->size, (uint8_t *)call->argument});
    enum status status = instance->init && instance->init->plugin
                             ? create_plugin(&instance->plugin, instance->init->plugin, err)
                             : error_set(err, STATUS_FAILED, "an actor got an ActorInit that is malformed");
    if (status != STATUS_OK)
        return status;

    actor_set_handlers(actor, (struct actor_handlers){&instance->plugin, .interrupt = interrupt});
    loop_lock(actor->loop);
    status = callers_listen(actor, instance->init, &instance->result, err);
    loop_unlock(actor->loop);
    return status;
}

/* Running methods */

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
    error_format(err, "%s has no method %s", plugin->title.string, format_quoted(name).string);
    spelling_advise(&spelling, "methods", err);
    return STATUS_FAILED;
}

static enum status run_method(struct instance *instance, const struct actor_call *call, struct error *err)
{
    typedef troupe_status(*method_hook) TROUPE_ARGS_METHOD;
    static const troupe_request_api api = {add_to_result, own_cluster};
    const struct plugin *plugin = &instance->plugin;
    const troupe_hook *method;
    enum status status = find_method(plugin, call->method, &method, err);
    if (status != STATUS_OK)
        return status;

    instance->request = (troupe_request){{fail}, &api, call->argument, call->size};
    crash_context_enter(plugin->title.string, method->name);
    troupe_status returned = ((method_hook)method->function)(plugin->self, &instance->request);
    crash_context_leave();

    status = call_result_take(&instance->call_result, returned, err);
    return status == STATUS_OK ? status
                               : error_wrap(err, status, "%s: %s", plugin->title.string, method->name);
}

static void reply(struct instance *instance, enum status status, const struct error *err)
{
    actor_reply(instance->actor, status, &instance->result, err);
    text_free(&instance->result);
}

void methods_serve(struct actor *actor, const struct actor_call *init)
{
    struct instance instance = {.actor = actor};
    struct error err;
    enum status created = initialize(&instance, init, &err);
    reply(&instance, created, &err);

    for (struct actor_call call; actor_next_call(actor, &call);)
        reply(&instance, created == STATUS_OK ? run_method(&instance, &call, &err) : created, &err);

    actor_set_handlers(actor, (struct actor_handlers){0});
    plugin_destroy(&instance.plugin);
    message_free(instance.init);
}
