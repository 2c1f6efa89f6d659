/* Calls the callbacks' hooks. services.c answers what they call meanwhile. */
#include "rpc/proto/message.h"
#include "worker/train/trainer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* What some hooks take beside the trainer. */
struct extras {
    const char *message;
    const char **names;
    double *values;
    size_t count;
};

bool callbacks_have(const struct trainer *trainer, int hook)
{
    for (size_t i = 0; i < trainer->workload.callback_count; i++)
        if (trainer->workload.callbacks[i].table.hooks[hook].function)
            return true;
    return false;
}

/* Callbacks of one name are matched in order, so a job that resumes may add or drop others. */
static const CallbackState *state_of(const struct trainer *trainer, const struct plugin *plugin)
{
    size_t earlier = 0;
    for (const struct plugin *other = trainer->workload.callbacks; other < plugin; other++)
        earlier += strcmp(other->entry->name, plugin->entry->name) == 0;

    const TrainerState *state = trainer->course->state;
    for (size_t i = 0; i < state->n_callbacks; i++)
        if (strcmp(state->callbacks[i]->name, plugin->entry->name) == 0 && earlier-- == 0)
            return state->callbacks[i];
    return NULL;
}

/* The only place where a hook's function is cast back to the type that the loader found it to have. */
static troupe_status invoke(struct trainer *trainer, const struct plugin *plugin, int hook,
                            const struct extras *extras)
{
#define AS(form) ((troupe_status(*) TROUPE_ARGS_##form)plugin->table.hooks[hook].function)
    troupe_trainer *handle = &trainer->hooks.handle;
    const TrainerState *state = trainer->course->state;
    const CallbackState *saved = hook == TROUPE_ID_on_load_checkpoint ? state_of(trainer, plugin) : NULL;

    if (hook == TROUPE_ID_on_exception)
        return AS(MESSAGE)(plugin->self, handle, extras->message);
    if (hook == TROUPE_ID_on_log)
        return AS(FIGURES)(plugin->self, handle, extras->names, extras->values, extras->count);
    if (hook == TROUPE_ID_join_post)
        return AS(JOINER)(plugin->self, handle, troupe_samples(handle) > 0);
    if (hook == TROUPE_ID_on_load_checkpoint)
        return saved ? AS(STATE)(plugin->self, handle, saved->state.data ? (void *)saved->state.data : "",
                                 saved->state.len)
                     : TROUPE_OK;
    if (hook == TROUPE_ID_on_train_epoch_end && plugin->table.hooks[hook].form == 1)
        return AS(OUTPUTS)(plugin->self, handle,
                           &(troupe_outputs){state->epoch_losses, state->n_epoch_losses});
    return AS(TRAINER)(plugin->self, handle);
#undef AS
}

static enum status call(struct trainer *trainer, size_t index, int hook, const struct extras *extras,
                        struct error *err)
{
    struct hooks *hooks = &trainer->hooks;
    const struct plugin *plugin = &trainer->workload.callbacks[index];
    if (!plugin->table.hooks[hook].function)
        return STATUS_OK;

    hooks->plugin = plugin;
    hooks->hook = hook;
    plugin_enter(plugin, hook);
    return plugin_leave(plugin, hook, &hooks->call_result, invoke(trainer, plugin, hook, extras), err);
}

enum status callback_fire_unnumbered(struct trainer *trainer, size_t index, int hook, struct error *err)
{
    return call(trainer, index, hook, &(struct extras){0}, err);
}

enum status callback_fire(struct trainer *trainer, size_t index, int hook, struct error *err)
{
    struct hooks *hooks = &trainer->hooks;
    if (!trainer->workload.callbacks[index].table.hooks[hook].function || ++hooks->call <= hooks->done)
        return STATUS_OK;

    enum status status = callback_fire_unnumbered(trainer, index, hook, err);
    hooks->was_cut_short = status != STATUS_OK;
    hooks->done += status == STATUS_OK;
    return status;
}

enum status callbacks_fire(struct trainer *trainer, int hook, struct error *err)
{
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < trainer->workload.callback_count; i++)
        status = callback_fire(trainer, i, hook, err);
    return status;
}

enum status callbacks_log(struct trainer *trainer, struct error *err)
{
    const TrainerState *state = trainer->course->state;
    bool is_due = state->step % trainer->workload.job->trainer->log_every == 0;
    struct extras fresh = {0};
    for (size_t i = 0; i < state->n_metrics; i++) {
        const Metric *metric = state->metrics[i];
        if (metric->tick <= trainer->hooks.logged || metric->tick > trainer->course->ticks ||
            (metric->is_frequent && !is_due))
            continue;
        fresh.values = memory_grow(fresh.values, fresh.count, sizeof *fresh.values);
        fresh.values[fresh.count] = metric->value;
        *APPEND(fresh.names, fresh.count) = metric->name;
    }
    trainer->hooks.logged = trainer->course->ticks;

    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && fresh.count > 0 && i < trainer->workload.callback_count; i++)
        status = call(trainer, i, TROUPE_ID_on_log, &fresh, err);
    free(fresh.names);
    free(fresh.values);
    return status;
}

enum status callbacks_save(struct trainer *trainer, struct error *err)
{
    TrainerState *state = trainer->course->state;
    MESSAGE_CLEAR(state, callbacks);

    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < trainer->workload.callback_count; i++) {
        status = callback_fire_unnumbered(trainer, i, TROUPE_ID_on_save_checkpoint, err);
        CallbackState *saved = *MESSAGE_APPEND(state, callbacks) =
            message_create(&callback_state__descriptor);
        saved->name = string_copy(trainer->workload.callbacks[i].entry->name);
        saved->state = message_bytes(&trainer->hooks.saved);
        trainer->hooks.saved = (struct text){0};
    }
    return status;
}

void callbacks_abandon(struct trainer *trainer, const char *message)
{
    static const int hooks[] = {TROUPE_ID_on_exception, TROUPE_ID_teardown};
    struct error err;
    trainer->hooks.company = COMPANY_NONE;
    for (size_t i = message ? 0 : 1; trainer->hooks.are_set_up && i < COUNT_OF(hooks); i++)
        for (size_t j = 0; j < trainer->workload.callback_count; j++)
            if (call(trainer, j, hooks[i], &(struct extras){.message = message}, &err) != STATUS_OK)
                fprintf(stderr, "%s\n", err.message);
    trainer->hooks.are_set_up = false;
}
