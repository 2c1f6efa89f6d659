#include "worker/loop/operation.h"

#include "worker/loop/parameters.h"

/* A new generation */

/* A checkpoint of this step that a failure left unfinished is taken again. */
static void retake_checkpoint(RunState *run, const struct elastic *engine)
{
    if (run->checkpointed == run->state->step && run->checkpointed != run->restored &&
        elastic_newest_checkpoint(engine) != run->checkpointed) {
        run->checkpointed = -1;
        run->wants_checkpoint = true;
    }
}

static enum status follow_replica(struct fit_loop *loop, struct error *err)
{
    const struct replica *replica = elastic_replica(loop->view.engine);
    if (loop->compute.generation == replica->group.generation || elastic_is_recovering(loop->view.engine))
        return STATUS_OK;

    loop->view.has_spoilt_parameters = false;
    retake_checkpoint(loop->view.run, loop->view.engine);
    compute_close(&loop->compute);
    enum status status = compute_open(&loop->compute, &loop->workload, replica, err);
    return status == STATUS_OK ? callbacks_begin_generation(&loop->callbacks, replica->is_restored, err)
                               : status;
}

/* Checkpoints */

/* Whether a checkpoint taken here would be of a whole step, and of a whole epoch if that step ends one. A job
 * that resumed from it would fire the end hooks again, so it must not have what those did to the weights. */
static bool is_at_rest(const RunState *run)
{
    bool is_between_epochs = run->stage == STAGE_EPOCH_START || run->stage == STAGE_SAVE ||
                             (run->stage == STAGE_TEARDOWN && !run->has_changed_weights);
    bool is_before_step = run->stage == STAGE_STEP && run->changed_at_call <= run->calls;
    return is_before_step || (is_between_epochs && run->callback == 0);
}

static bool keeps_state_in(const struct fit_loop *loop, int hook)
{
    for (size_t i = 0; i < loop->workload.callback_count; i++) {
        const struct plugin *callback = &loop->workload.callbacks[i];
        if (callback->table.hooks[hook].function &&
            callback->table.hooks[TROUPE_ID_on_save_checkpoint].function)
            return true;
    }
    return false;
}

/* A job that resumes between two steps fires every hook between them. So once one of those may have changed a
 * callback's state, or the weights, the job must not stop before the next step. */
static bool must_reach_next_step(const struct fit_loop *loop)
{
    enum stage now = loop->view.run->stage;
    bool is_between_steps = now == STAGE_EPOCH_START || (now >= STAGE_JOIN_POST && now <= STAGE_EPOCH_END);
    if (is_between_steps && (loop->view.run->has_changed_weights || loop->callbacks.call.changes.count > 0))
        return true;
    if (now == STAGE_EPOCH_START)
        return keeps_state_in(loop, TROUPE_ID_on_train_epoch_start);

    bool has_changed = false;
    for (enum stage stage = STAGE_JOIN_POST; stage <= now && now <= STAGE_EPOCH_END; stage++)
        has_changed |= stage == STAGE_VALIDATION
                           ? keeps_state_in(loop, TROUPE_ID_on_validation_batch_start) ||
                                 keeps_state_in(loop, TROUPE_ID_on_validation_batch_end)
                           : keeps_state_in(loop, stage_hook(stage));
    return has_changed;
}

static enum status take_checkpoint(struct fit_loop *loop, struct error *err)
{
    RunState *run = loop->view.run;
    profile_enter(&loop->profile, PHASE_CHECKPOINT);
    elastic_await_checkpoint(loop->view.engine);
    run->checkpointed = run->state->step;

    enum status status = mapped_files_check(&loop->workload.mapped_data, err);
    if (status == STATUS_OK)
        status = callbacks_save(&loop->callbacks, elastic_group(loop->view.engine)->rank == 0, err);
    if (status == STATUS_OK)
        status = elastic_checkpoint(loop->view.engine, run->state, &loop->callbacks.call.files, err);
    callbacks_drop_saved(&loop->callbacks);
    profile_enter(&loop->profile, PHASE_BETWEEN);
    return status;
}

static enum status checkpoint_if_due(struct fit_loop *loop, struct error *err)
{
    RunState *run = loop->view.run;
    if (!elastic_is_interrupted(loop->view.engine) && !(run->wants_checkpoint && is_at_rest(run)))
        return STATUS_OK;

    run->wants_checkpoint = false;
    return run->state->step == run->checkpointed ? STATUS_OK : take_checkpoint(loop, err);
}

/* The boundary */

/* A reshard may have come before this, or come inside it. Callbacks are told of each. */
static enum status mark_boundary(struct fit_loop *loop, struct error *err)
{
    const RunState *run = loop->view.run;
    enum status status = follow_replica(loop, err);

    /* Until training has begun there is nothing worth carrying over. */
    if (status == STATUS_OK && run->stage > STAGE_TRAIN_START)
        status = elastic_boundary(loop->view.engine, run->ticks, err);
    return status == STATUS_OK ? follow_replica(loop, err) : status;
}

/* What each worker does by itself between two operations. */
static enum status do_what_is_due(struct fit_loop *loop, struct error *err)
{
    struct elastic *engine = loop->view.engine;

    /* A worker that is behind the others does this once it has reached them. And nothing comes between a step
     * and its on_train_batch_end. */
    if (elastic_is_recovering(engine) || loop->view.run->stage == STAGE_BATCH_END)
        return STATUS_OK;

    enum status status = callbacks_log(&loop->callbacks, err);
    if (status == STATUS_OK)
        status = mapped_files_check_throttled(&loop->workload.mapped_data, err);
    if (status == STATUS_OK)
        status = checkpoint_if_due(loop, err);
    if (status == STATUS_OK && elastic_is_interrupted(engine))
        run_state_replay(loop->view.run, loop->view.actor); /* there may be no next rank 0 to do it */
    return status == STATUS_OK ? elastic_yield(engine, err) : status;
}

enum status operation_run(struct fit_loop *loop, operation_attempt *attempt, struct error *err)
{
    enum status status;
    elastic_defer_stop(loop->view.engine, must_reach_next_step(loop));
    do {
        parameters_finish_gather(loop);
        status = mark_boundary(loop, err);
        if (status == STATUS_OK && parameters_await_changes(loop))
            status = parameters_change_first(loop, err);
        if (status == STATUS_OK)
            status = do_what_is_due(loop, err);
        if (status == STATUS_OK)
            status = attempt(loop, err);
        status = elastic_recover(loop->view.engine, status, err);
    } while (status == STATUS_RETRY);

    if (status == STATUS_OK) {
        loop->view.run->ticks++;
        loop->view.run->calls = loop->callbacks.call.number;
    }
    return status;
}
