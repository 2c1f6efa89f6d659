/* Calls the callbacks' hooks, and serves the calls of <troupe/callback.h> meanwhile. */
#include "base/memory.h"
#include "worker/train/trainer.h"

#include <stdio.h>
#include <string.h>

static struct trainer *trainer_of(troupe_trainer *handle)
{
    return CONTAINER_OF(handle, struct trainer, handle);
}

static int get_rank(troupe_trainer *handle)
{
    return (int)trainer_of(handle)->rank;
}

static int get_world_size(troupe_trainer *handle)
{
    return (int)trainer_of(handle)->plan->layout.world_size;
}

static int get_epoch(troupe_trainer *handle)
{
    return (int)trainer_of(handle)->epoch;
}

static int64_t get_step(troupe_trainer *handle)
{
    return trainer_of(handle)->step;
}

static double get_loss(troupe_trainer *handle)
{
    return trainer_of(handle)->loss;
}

static uint64_t get_peak_memory(troupe_trainer *handle)
{
    struct device *device = trainer_of(handle)->device;
    return device->ops->peak_memory(device);
}

static void log_metric(troupe_trainer *handle, const char *name, double value)
{
    struct trainer *trainer = trainer_of(handle);
    size_t length = name ? strlen(name) : 0;
    if (length == 0 || length > METRIC_MOST_NAME_BYTES) {
        verdict_fail(&trainer->verdict, "troupe_log needs a name of 1 to %d bytes, not %s",
                     METRIC_MOST_NAME_BYTES, phrase_quoted(name ? name : "").string);
        return;
    }

    struct metric *metric = APPEND(trainer->metrics.items, trainer->metrics.count);
    *metric = (struct metric){.call = trainer->hook_calls, .step = trainer->step, .value = value};
    memcpy(metric->name, name, length + 1);
}

static void request_stop(troupe_trainer *handle)
{
    trainer_of(handle)->wants_stop = true;
}

static void fail(troupe_call *call, const char *format, va_list arguments)
{
    verdict_vfail(&CONTAINER_OF(call, struct trainer, handle.call)->verdict, format, arguments);
}

void callbacks_open(struct trainer *trainer)
{
    static const troupe_trainer_api api = {
        .rank = get_rank,
        .world_size = get_world_size,
        .epoch = get_epoch,
        .step = get_step,
        .loss = get_loss,
        .peak_memory = get_peak_memory,
        .log = log_metric,
        .request_stop = request_stop,
    };
    trainer->handle = (troupe_trainer){{fail}, &api};
}

bool callbacks_have(const struct trainer *trainer, int hook)
{
    const struct workload *workload = trainer->plan->workload;
    for (size_t i = 0; i < workload->callback_count; i++)
        if (workload->callbacks[i].table.hooks[hook].function)
            return true;
    return false;
}

/* The only place where a hook's function is cast back to the type that the loader found it to have. */
static troupe_status invoke(struct trainer *trainer, const struct plugin *plugin, int hook,
                            const char *message)
{
    typedef troupe_status(*plain_hook) TROUPE_ARGS_TRAINER;
    typedef troupe_status(*outputs_hook) TROUPE_ARGS_OUTPUTS;
    typedef troupe_status(*message_hook) TROUPE_ARGS_MESSAGE;
    const struct bound_hook *bound = &plugin->table.hooks[hook];

    if (hook == TROUPE_ID_on_exception)
        return ((message_hook)bound->function)(plugin->self, &trainer->handle, message);
    if (hook == TROUPE_ID_on_train_epoch_end && bound->form == 1)
        return ((outputs_hook)bound->function)(
            plugin->self, &trainer->handle, &(troupe_outputs){trainer->epoch_losses, trainer->epoch_steps});
    return ((plain_hook)bound->function)(plugin->self, &trainer->handle);
}

static enum status fire_one(struct trainer *trainer, const struct plugin *plugin, int hook,
                            const char *message, struct error *err)
{
    if (!plugin->table.hooks[hook].function)
        return STATUS_OK;

    trainer->hook_calls++;
    enum status status = verdict_take(&trainer->verdict, invoke(trainer, plugin, hook, message), err);
    if (status != STATUS_OK)
        error_prefix(err, "callback %s: hook %s", plugin->name, plugin->kind->hooks[hook].name);
    return status;
}

enum status callbacks_fire(struct trainer *trainer, int hook, struct error *err)
{
    const struct workload *workload = trainer->plan->workload;
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < workload->callback_count; i++)
        status = fire_one(trainer, &workload->callbacks[i], hook, NULL, err);
    return status;
}

void callbacks_fire_failure(struct trainer *trainer, const char *message)
{
    static const int hooks[] = {TROUPE_ID_on_exception, TROUPE_ID_teardown};
    const struct workload *workload = trainer->plan->workload;
    struct error err;
    for (size_t i = 0; i < COUNT_OF(hooks); i++)
        for (size_t j = 0; j < workload->callback_count; j++)
            if (fire_one(trainer, &workload->callbacks[j], hooks[i], message, &err) != STATUS_OK)
                fprintf(stderr, "%s\n", err.message);
}
