/* Read it from the bottom. Each stage is one or more of the engine's operations, so it runs exactly once on
 * every survivor. A newcomer runs the same code from its top, and passes over the stages that are behind the
 * group. */
#include "worker/loop/fit.h"

#include "worker/callbacks/sync.h"
#include "worker/loop/operation.h"
#include "worker/loop/step.h"
#include "worker/loop/validate.h"
#include "worker/model/weights.h"

/* One way through the loop. After a failure, every stage and loop is passed over. */
struct fitting {
    struct fit_loop *loop;
    RunState *run;
    int64_t steps_per_epoch, total_steps;
    bool is_seeking; /* the stage that the run state is at */
    enum status status;
    struct error *err;
};

/* Stages */

/* Whether to go into a block of stages that ends with `last`. */
static bool enters(const struct fitting *fitting, enum stage last, bool condition)
{
    return fitting->status == STATUS_OK && (fitting->is_seeking ? fitting->run->stage <= last : condition);
}

static bool enter_stage(struct fitting *fitting, enum stage stage)
{
    if (!enters(fitting, stage, true))
        return false;
    if (!fitting->is_seeking)
        fitting->run->callback = 0;
    fitting->run->stage = stage;
    fitting->is_seeking = false;
    return true;
}

/* This and `fire` return whether they ran the stage to its end. */
static bool run(struct fitting *fitting, enum stage stage, operation_attempt *attempt)
{
    return enter_stage(fitting, stage) &&
           (fitting->status = operation_run(fitting->loop, attempt, fitting->err)) == STATUS_OK;
}

/* The workers sync after each callback, so the next sees what it logged. After the last, it sets `callback`
 * to UINT32_MAX. */
static enum status attempt_next_callback(struct fit_loop *loop, struct error *err)
{
    RunState *state = loop->view.run;
    int hook = stage_hook(state->stage);
    size_t index = callbacks_find(&loop->callbacks, hook, state->callback);
    if (state->stage == STAGE_SETUP || state->stage == STAGE_TEARDOWN)
        loop->callbacks.are_set_up = state->stage == STAGE_SETUP;
    if (index == SIZE_MAX) {
        state->callback = UINT32_MAX;
        return STATUS_OK;
    }

    profile_enter(&loop->profile, PHASE_BETWEEN);
    enum status status = callbacks_fire_one(&loop->callbacks, index, hook, err);
    if (status == STATUS_OK)
        status = sync_requests(&loop->callbacks, hook, err);
    if (status == STATUS_OK)
        state->callback = (uint32_t)index + 1;
    return status;
}

static bool fire(struct fitting *fitting, enum stage stage)
{
    if (!enter_stage(fitting, stage))
        return false;
    while (fitting->status == STATUS_OK && fitting->run->callback != UINT32_MAX)
        fitting->status = operation_run(fitting->loop, attempt_next_callback, fitting->err);
    return fitting->status == STATUS_OK;
}

/* All wait until the scheduler has the weights, so that no later failure can lose them. */
static enum status attempt_save(struct fit_loop *loop, struct error *err)
{
    const struct training_view *view = &loop->view;
    const struct replica *replica = loop->compute.replica;
    struct weights_source source = {&loop->workload, &replica->store, view->run->state->step};
    enum status status = stamps_check(&loop->workload.mapped_data, err);
    if (status == STATUS_OK)
        status = weights_send_final(&source, &replica->group, view->actor, err);
    elastic_await_checkpoint(view->engine);
    if (status == STATUS_OK)
        status = actor_flush(view->actor, err);
    return status == STATUS_OK ? sync_requests(&loop->callbacks, TROUPE_ID_on_train_epoch_end, err) : status;
}

/* The loop */

static bool has_steps_left(const struct fitting *fitting)
{
    return !fitting->run->state->is_stopping && fitting->run->state->step < fitting->total_steps;
}

static int64_t steps_into_epoch(const struct fitting *fitting)
{
    return fitting->run->state->step - fitting->run->state->epoch * fitting->steps_per_epoch;
}

static void validate(struct fitting *fitting)
{
    fire(fitting, STAGE_VALIDATION_START);
    fire(fitting, STAGE_VALIDATION_EPOCH_START);
    run(fitting, STAGE_VALIDATION, validate_attempt);
    fire(fitting, STAGE_VALIDATION_EPOCH_END);
    fire(fitting, STAGE_VALIDATION_END);
}

/* A job that resumes may do so inside an epoch, which is then still open, or may have been stopped inside
 * one. */
static void train_epoch(struct fitting *fitting)
{
    const struct workload *workload = &fitting->loop->workload;
    int64_t checkpoint_every = workload->job->checkpoint->every_steps;
    TrainerState *state = fitting->run->state;
    if (!state->is_epoch_open) {
        state->epoch = state->step / fitting->steps_per_epoch;
        state->n_epoch_losses = steps_into_epoch(fitting) == 0 ? 0 : state->n_epoch_losses;
    }
    if (fire(fitting, STAGE_EPOCH_START))
        state->is_epoch_open = true;

    while (enters(fitting, STAGE_BATCH_END,
                  has_steps_left(fitting) && steps_into_epoch(fitting) < fitting->steps_per_epoch)) {
        run(fitting, STAGE_STEP, step_attempt);
        if (run(fitting, STAGE_BATCH_END, step_attempt_end) && checkpoint_every > 0)
            fitting->run->wants_checkpoint |= state->step % checkpoint_every == 0;
    }

    if (enters(fitting, STAGE_VALIDATION_END, steps_into_epoch(fitting) > 0)) {
        fire(fitting, STAGE_JOIN_POST);
        if (workload->val.samples > 0)
            validate(fitting);
    }

    if (fire(fitting, STAGE_EPOCH_END)) {
        state->is_epoch_open = false;
        fitting->run->wants_checkpoint |= checkpoint_every == 0;
    }
}

static void train(struct fitting *fitting)
{
    fire(fitting, STAGE_FIT_START);
    fire(fitting, STAGE_TRAIN_START);
    while (enters(fitting, STAGE_EPOCH_END, fitting->run->state->is_epoch_open || has_steps_left(fitting)))
        train_epoch(fitting);
    run(fitting, STAGE_SAVE, attempt_save);
    fire(fitting, STAGE_TRAIN_END);
    fire(fitting, STAGE_FIT_END);
}

static enum status run_job(struct fit_loop *loop, struct error *err)
{
    struct batching batching = workload_batching(&loop->workload, 1);
    struct fitting fitting = {
        loop, loop->view.run, batching.steps_per_epoch, batching.total_steps, .is_seeking = true, .err = err};
    fire(&fitting, STAGE_SETUP);
    fire(&fitting, STAGE_LOAD);
    fire(&fitting, STAGE_MEMBERSHIP);
    if (batching.steps_per_epoch > 0)
        train(&fitting);
    else
        validate(&fitting);
    fire(&fitting, STAGE_TEARDOWN);
    return fitting.status;
}

enum status fit(struct fit_loop *loop, struct error *err)
{
    enum status status;
    do {
        loop->is_joining = true;
        status = elastic_join(loop->view.engine, err);
        loop->is_joining = false;
        if (status == STATUS_OK)
            status = run_job(loop, err);
    } while (status == STATUS_REJOIN);
    return status;
}
