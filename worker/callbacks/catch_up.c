#include "worker/callbacks/catch_up.h"

#include "rpc/proto/message.h"

enum status catch_up_save(struct callbacks *callbacks, struct text *out, struct state_files *files,
                          struct error *err)
{
    LoopState state = LOOP_STATE__INIT;
    state.run = callbacks->call.view->run;
    state.calls_done = callbacks->count.done;
    state.logged = callbacks->logged;
    state.are_set_up = callbacks->are_set_up;
    state.has_weight_changes = callbacks->call.changes.count > 0;

    enum status status = callbacks->are_set_up ? callbacks_save(callbacks, true, err) : STATUS_OK;
    state_files_move(files, &callbacks->call.files);
    if (status == STATUS_OK)
        status = weight_changes_save(&callbacks->call.changes, files, err);
    if (status == STATUS_OK)
        message_pack(&state, out);
    callbacks_drop_saved(callbacks);
    return status;
}

/* Fires a stage's hook for the callbacks that the others have fired it for. In the stage under way, they may
 * have completed one more call than the run state says. */
static enum status replay_stage(struct callbacks *callbacks, enum stage stage, struct error *err)
{
    const RunState *run = callbacks->call.view->run;
    int hook = stage_hook(stage);
    bool is_one_more_done = callbacks->count.done > run->calls;
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && (i = callbacks_find(callbacks, hook, i)) != SIZE_MAX; i++) {
        bool is_past = stage < run->stage || i < run->callback;
        if (is_past || is_one_more_done)
            status = callbacks_fire_unnumbered(callbacks, i, hook, err);
        is_one_more_done &= is_past;
    }
    return status;
}

static enum status replay_start_hooks(struct callbacks *callbacks, struct error *err)
{
    static const struct {
        enum stage start, end;
    } spans[] = {
        {STAGE_SETUP, STAGE_TEARDOWN},
        {STAGE_FIT_START, STAGE_TEARDOWN},
        {STAGE_TRAIN_START, STAGE_TEARDOWN},
        {STAGE_EPOCH_START, STAGE_EPOCH_END},
        {STAGE_VALIDATION_START, STAGE_VALIDATION_END},
        {STAGE_VALIDATION_EPOCH_START, STAGE_VALIDATION_EPOCH_END},
    };
    enum stage now = callbacks->call.view->run->stage;
    enum status status = STATUS_OK;
    callbacks->call.scope = SCOPE_CATCHING_UP;
    callbacks->are_set_up = true;
    for (size_t i = 0; status == STATUS_OK && i < COUNT_OF(spans); i++)
        if (spans[i].start <= now && now <= spans[i].end)
            status = replay_stage(callbacks, spans[i].start, err);
    callbacks->call.scope = SCOPE_ALL;
    return status;
}

static enum status load_weight_changes(struct hook_call *call, const LoopState *source, struct error *err)
{
    struct mapping saved = {0};
    enum status status = source->has_weight_changes
                             ? state_files_map(&call->files, call->files.count - 1, &saved, err)
                             : STATUS_OK;
    if (status == STATUS_OK)
        status = weight_changes_load(&call->changes, saved, err);
    file_unmap(&saved);
    return status;
}

enum status catch_up_load(struct callbacks *callbacks, const LoopState *source, struct error *err)
{
    const struct training_view *view = callbacks->call.view;
    bool is_newcomer = !callbacks->are_set_up && callbacks->count.done == 0;
    callbacks->call.number = view->run->calls;
    callbacks->count.done = source->calls_done;
    callbacks->logged = source->logged;

    enum status status = load_weight_changes(&callbacks->call, source, err);
    if (status == STATUS_OK && is_newcomer)
        status = replay_start_hooks(callbacks, err);
    if (status == STATUS_OK)
        status = callbacks_fire_all_unnumbered(callbacks, TROUPE_ID_on_load_checkpoint, err);
    callbacks_drop_saved(callbacks);
    callbacks->are_set_up = source->are_set_up;
    return status;
}
