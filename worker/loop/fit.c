#include "worker/loop/fit.h"

#include "worker/callbacks/sync.h"
#include "worker/loop/stages.h"
#include "worker/loop/step.h"
#include "worker/loop/validate.h"
#include "worker/model/weights_upload.h"

static void train(struct stages *stages, const struct batching *batching);
static void train_epoch(struct stages *stages, const struct batching *batching);
static void validate(struct stages *stages);
static operation_attempt save_attempt;

static bool has_steps_left(const TrainerState *state, const struct batching *batching)
{
    return !state->is_stopping && state->step < batching->total_steps;
}

static int64_t steps_into_epoch(const TrainerState *state, const struct batching *batching)
{
    return state->step - state->epoch * batching->steps_per_epoch;
}

/* It goes round again only after a rollback. */
enum status fit(struct fit_loop *loop, struct error *err)
{
    struct batching batching = workload_batching(&loop->workload, 1); /* for its counts of steps */
    struct stages stages;
    do {
        loop->is_joining = true;
        stages = (struct stages){loop, .is_seeking = true, .status = elastic_join(loop->view.engine, err),
                                 .err = err};
        loop->is_joining = false;
        if (stages.status != STATUS_OK)
            break;

        stages_fire(&stages, STAGE_SETUP);
        if (stages_fire(&stages, STAGE_LOAD))
            state_files_close(&loop->callbacks.call.files);
        stages_fire(&stages, STAGE_MEMBERSHIP);
        if (batching.steps_per_epoch > 0)
            train(&stages, &batching);
        else
            validate(&stages);
        stages_fire(&stages, STAGE_TEARDOWN);
    } while (stages.status == STATUS_REJOIN);
    return stages.status;
}

static void train(struct stages *stages, const struct batching *batching)
{
    RunState *run = stages->loop->view.run;
    const TrainerState *state = run->state;
    stages_fire(stages, STAGE_FIT_START);
    stages_fire(stages, STAGE_TRAIN_START);

    while (stages_enter(stages, STAGE_EPOCH_END, state->is_epoch_open || has_steps_left(state, batching)))
        train_epoch(stages, batching);

    if (stages_run(stages, STAGE_SAVE, save_attempt))
        run->has_changed_weights = false;
    stages_fire(stages, STAGE_TRAIN_END);
    stages_fire(stages, STAGE_FIT_END);
    if (stages_enter(stages, STAGE_SAVE_AGAIN, run->has_changed_weights))
        stages_run(stages, STAGE_SAVE_AGAIN, save_attempt);
}

/* A job that resumes may do so inside an epoch. That is still open, unless a stop had ended it early. */
static void train_epoch(struct stages *stages, const struct batching *batching)
{
    RunState *run = stages->loop->view.run;
    TrainerState *state = run->state;
    int64_t checkpoint_every = batching->job->checkpoint->every_steps;

    if (!state->is_epoch_open) {
        state->epoch = state->step / batching->steps_per_epoch;
        if (steps_into_epoch(state, batching) == 0)
            state->n_epoch_losses = 0;
    }
    if (stages_fire(stages, STAGE_EPOCH_START))
        state->is_epoch_open = true;

    while (stages_enter(stages, STAGE_BATCH_END,
                        has_steps_left(state, batching) &&
                            steps_into_epoch(state, batching) < batching->steps_per_epoch)) {
        stages_run(stages, STAGE_STEP, step_attempt);
        if (stages_run(stages, STAGE_BATCH_END, step_attempt_end))
            run->wants_checkpoint |= checkpoint_every > 0 && state->step % checkpoint_every == 0;
    }

    if (stages_enter(stages, STAGE_VALIDATION_END, steps_into_epoch(state, batching) > 0)) {
        stages_fire(stages, STAGE_JOIN_POST);
        if (stages->loop->workload.val.samples > 0)
            validate(stages);
    }

    if (stages_fire(stages, STAGE_EPOCH_END)) {
        state->is_epoch_open = false;
        run->wants_checkpoint |= checkpoint_every == 0;
    }
}

static void validate(struct stages *stages)
{
    stages_fire(stages, STAGE_VALIDATION_START);
    stages_fire(stages, STAGE_VALIDATION_EPOCH_START);
    stages_run(stages, STAGE_VALIDATION, validate_attempt);
    stages_fire(stages, STAGE_VALIDATION_EPOCH_END);
    stages_fire(stages, STAGE_VALIDATION_END);
}

/* All wait until the scheduler has the weights, so that no later failure can lose them. */
static enum status save_attempt(struct fit_loop *loop, struct error *err)
{
    const struct training_view *view = &loop->view;
    const struct replica *replica = loop->compute.replica;
    struct weights_source source = {&loop->workload, &replica->store, &replica->group,
                                    .step = view->run->state->step};
    enum status status = mapped_files_check(&loop->workload.mapped_data, err);
    if (status == STATUS_OK)
        status = weights_send_final(&source, view->actor, err);
    elastic_await_checkpoint(view->engine);
    if (status == STATUS_OK)
        status = actor_flush(view->actor, err);
    return status == STATUS_OK ? sync_requests(&loop->callbacks, TROUPE_ID_on_train_epoch_end, err) : status;
}
