#include "worker/callbacks/callbacks.h"

#include "plugins/loader/callback.h"
#include "rpc/proto/message.h"

#include <stdio.h>
#include <stdlib.h>

static const struct workload *workload_of(const struct callbacks *callbacks)
{
    return callbacks->call.view->workload;
}

void callbacks_open(struct callbacks *callbacks, const struct training_view *view)
{
    *callbacks = (struct callbacks){0};
    hook_call_init(&callbacks->call, view);
}

void callbacks_close(struct callbacks *callbacks)
{
    hook_call_free(&callbacks->call);
}

size_t callbacks_find(const struct callbacks *callbacks, int hook, size_t first)
{
    for (size_t i = first; i < workload_of(callbacks)->callback_count; i++)
        if (workload_of(callbacks)->callbacks[i].table.hooks[hook].function)
            return i;
    return SIZE_MAX;
}

/* One call */

/* `file` is mapped if the state lies in one. */
static enum status find_state(const struct hook_call *call, const CallbackState *saved, struct mapping *file,
                              struct hook_arguments *out, struct error *err)
{
    enum status status = saved->file ? state_files_map(&call->files, saved->file - 1, file, err) : STATUS_OK;
    out->state = saved->file ? file->bytes : saved->state.data;
    out->state_size = saved->file ? file->size : saved->state.len;
    return status;
}

/* Adds the arguments that come from the run state. */
static enum status call_hook(struct callbacks *callbacks, size_t index, int hook,
                             const struct hook_arguments *given, struct error *err)
{
    struct hook_call *call = &callbacks->call;
    call->plugin = &workload_of(callbacks)->callbacks[index];
    call->hook = hook;

    struct hook_arguments arguments = *given;
    struct mapping file = {0};
    enum status status = STATUS_OK;
    if (hook == TROUPE_ID_on_train_epoch_end) {
        const TrainerState *state = call->view->run->state;
        arguments.outputs = (troupe_outputs){state->epoch_losses, state->n_epoch_losses};
    } else if (hook == TROUPE_ID_on_load_checkpoint) {
        const CallbackState *saved = hook_call_saved_state(call);
        if (!saved)
            return STATUS_OK;
        status = find_state(call, saved, &file, &arguments, err);
    }

    if (status == STATUS_OK)
        status = callback_call(call->plugin, hook, &call->handle, &arguments, &call->result, err);
    hook_call_end(call);
    file_unmap(&file);
    return status;
}

static enum status call_all(struct callbacks *callbacks, int hook, const struct hook_arguments *arguments,
                            struct error *err)
{
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < workload_of(callbacks)->callback_count; i++)
        status = call_hook(callbacks, i, hook, arguments, err);
    return status;
}

enum status callbacks_fire_unnumbered(struct callbacks *callbacks, size_t index, int hook, struct error *err)
{
    return call_hook(callbacks, index, hook, &(struct hook_arguments){0}, err);
}

enum status callbacks_fire_all_unnumbered(struct callbacks *callbacks, int hook, struct error *err)
{
    return call_all(callbacks, hook, &(struct hook_arguments){0}, err);
}

/* Numbered calls */

enum status callbacks_fire_one(struct callbacks *callbacks, size_t index, int hook, struct error *err)
{
    enum status status = STATUS_OK;
    if (++callbacks->call.number > callbacks->count.done) {
        status = callbacks_fire_unnumbered(callbacks, index, hook, err);
        callbacks->count.was_cut_short = status != STATUS_OK;
        callbacks->count.done += status == STATUS_OK;
    }
    return status == STATUS_OK ? hook_call_serve_reads(&callbacks->call, err) : status;
}

enum status callbacks_fire(struct callbacks *callbacks, int hook, struct error *err)
{
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && (i = callbacks_find(callbacks, hook, i)) != SIZE_MAX; i++)
        status = callbacks_fire_one(callbacks, i, hook, err);
    return status;
}

/* Between stages */

enum status callbacks_begin_generation(struct callbacks *callbacks, bool is_restored, struct error *err)
{
    RunState *run = callbacks->call.view->run;
    callbacks->call.number = run->calls;
    callbacks->count.was_cut_short = false;
    requests_keep(&callbacks->call.requests, run->synced_calls, callbacks->count.done);
    weight_changes_keep(&callbacks->call.changes, callbacks->count.done);
    if (is_restored || !callbacks->are_set_up || !callbacks_have(callbacks, TROUPE_ID_on_membership_change))
        return STATUS_OK;

    run->owes_sync = true;
    enum status status = callbacks_fire_all_unnumbered(callbacks, TROUPE_ID_on_membership_change, err);
    return status == STATUS_OK ? hook_call_serve_reads(&callbacks->call, err) : status;
}

enum status callbacks_log(struct callbacks *callbacks, struct error *err)
{
    if (!callbacks->are_set_up)
        return STATUS_OK;

    const RunState *run = callbacks->call.view->run;
    bool is_due = run->state->step % workload_of(callbacks)->job->trainer->log_every == 0;
    struct hook_arguments fresh = {0};
    for (size_t i = 0; i < run->state->n_metrics; i++) {
        const Metric *metric = run->state->metrics[i];
        if (metric->tick <= callbacks->logged || metric->tick > run->ticks ||
            (metric->is_frequent && !is_due))
            continue;
        fresh.values = memory_grow(fresh.values, fresh.count, sizeof *fresh.values);
        fresh.values[fresh.count] = metric->value;
        *APPEND(fresh.names, fresh.count) = metric->name;
    }
    callbacks->logged = run->ticks;

    enum status status = fresh.count > 0 ? call_all(callbacks, TROUPE_ID_on_log, &fresh, err) : STATUS_OK;
    free(fresh.names);
    free(fresh.values);
    return status;
}

enum status callbacks_save(struct callbacks *callbacks, bool is_wanted, struct error *err)
{
    const struct workload *workload = workload_of(callbacks);
    struct hook_call *call = &callbacks->call;
    callbacks_drop_saved(callbacks);

    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < workload->callback_count; i++) {
        CallbackState *saved = *MESSAGE_APPEND(call->view->run->state, callbacks) =
            message_create(&callback_state__descriptor);
        saved->name = string_copy(workload->callbacks[i].entry->name);
        call->saving = is_wanted ? saved : NULL;
        status = callbacks_fire_unnumbered(callbacks, i, TROUPE_ID_on_save_checkpoint, err);
        saved->state = message_bytes(&call->saved);
        call->saved = (struct text){0};
    }
    call->saving = NULL;
    return status;
}

void callbacks_drop_saved(struct callbacks *callbacks)
{
    MESSAGE_CLEAR(callbacks->call.view->run->state, callbacks);
    state_files_close(&callbacks->call.files);
}

void callbacks_abandon(struct callbacks *callbacks, const char *message)
{
    static const int hooks[] = {TROUPE_ID_on_exception, TROUPE_ID_teardown};
    struct error err;
    callbacks->call.scope = SCOPE_NONE;
    for (size_t i = message ? 0 : 1; callbacks->are_set_up && i < COUNT_OF(hooks); i++)
        for (size_t j = 0; j < workload_of(callbacks)->callback_count; j++)
            if (call_hook(callbacks, j, hooks[i], &(struct hook_arguments){.message = message}, &err) !=
                STATUS_OK)
                fprintf(stderr, "%s\n", err.message);
    callbacks->are_set_up = false;
}
