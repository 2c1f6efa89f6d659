/* Runs the stages of the course, one after another. */
#include "rpc/proto/message.h"
#include "worker/train/trainer.h"

int stage_hook(enum stage stage)
{
    static const int hooks[] = {
        [STAGE_SETUP] = TROUPE_ID_setup,
        [STAGE_LOAD] = TROUPE_ID_on_load_checkpoint,
        [STAGE_MEMBERSHIP] = TROUPE_ID_on_membership_change,
        [STAGE_FIT_START] = TROUPE_ID_on_fit_start,
        [STAGE_TRAIN_START] = TROUPE_ID_on_train_start,
        [STAGE_EPOCH_START] = TROUPE_ID_on_train_epoch_start,
        [STAGE_STEP] = -1,
        [STAGE_BATCH_END] = -1,
        [STAGE_JOIN_POST] = TROUPE_ID_join_post,
        [STAGE_VALIDATION_START] = TROUPE_ID_on_validation_start,
        [STAGE_VALIDATION_EPOCH_START] = TROUPE_ID_on_validation_epoch_start,
        [STAGE_VALIDATION] = -1,
        [STAGE_VALIDATION_EPOCH_END] = TROUPE_ID_on_validation_epoch_end,
        [STAGE_VALIDATION_END] = TROUPE_ID_on_validation_end,
        [STAGE_EPOCH_END] = TROUPE_ID_on_train_epoch_end,
        [STAGE_SAVE] = -1,
        [STAGE_TRAIN_END] = TROUPE_ID_on_train_end,
        [STAGE_FIT_END] = TROUPE_ID_on_fit_end,
        [STAGE_TEARDOWN] = TROUPE_ID_teardown,
        [STAGE_DONE] = -1,
    };
    return hooks[stage];
}

static void tick(struct trainer *trainer)
{
    trainer->course->ticks++;
    trainer->course->calls = trainer->hooks.call;
}

void trainer_complete_stage(struct trainer *trainer)
{
    tick(trainer);
    course_advance(trainer->course, &trainer->station->plan);
}

/* The workers agree after each callback, so the next sees what it logged. */
static enum status fire_next(struct trainer *trainer, int hook, struct error *err)
{
    const struct workload *workload = &trainer->workload;
    size_t index = trainer->course->callback;
    while (index < workload->callback_count && !workload->callbacks[index].table.hooks[hook].function)
        index++;
    if (index == workload->callback_count) {
        trainer_complete_stage(trainer);
        return STATUS_OK;
    }

    profile_enter(&trainer->profile, PHASE_BETWEEN);
    enum status status = callback_fire(trainer, index, hook, err);
    if (status == STATUS_OK)
        status = trainer_agree(trainer, hook, err);
    if (status == STATUS_OK) {
        tick(trainer);
        trainer->course->callback = (uint32_t)index + 1;
    }
    return status;
}

/* All wait until the scheduler has the weights, so that no later failure can lose them. */
static enum status save(struct trainer *trainer, struct error *err)
{
    enum status status = stamps_check(&trainer->workload.mapped_data, err);
    if (status == STATUS_OK)
        status = weights_send_final(trainer, err);
    writer_wait(&trainer->writer);
    if (status == STATUS_OK)
        status = actor_flush(trainer->actor, err);
    if (status == STATUS_OK)
        status = trainer_agree(trainer, TROUPE_ID_on_train_epoch_end, err);
    if (status == STATUS_OK)
        trainer_complete_stage(trainer);
    return status;
}

static enum status run_stage(struct trainer *trainer, struct error *err)
{
    enum stage stage = trainer->course->stage;
    if (stage == STAGE_SETUP || stage == STAGE_TEARDOWN)
        trainer->hooks.are_set_up = stage == STAGE_SETUP;

    switch (stage) {
    case STAGE_STEP:
        return trainer_step(trainer, err);
    case STAGE_BATCH_END:
        return trainer_end_batch(trainer, err);
    case STAGE_VALIDATION:
        return trainer_validate(trainer, err);
    case STAGE_SAVE:
        return save(trainer, err);
    default:
        return fire_next(trainer, stage_hook(stage), err);
    }
}

/* What each worker does by itself between two stages. A step and its on_train_batch_end count as one. */
static enum status tidy(struct trainer *trainer, struct error *err)
{
    Course *course = trainer->course;
    enum status status = trainer->hooks.are_set_up ? callbacks_log(trainer, err) : STATUS_OK;
    if (status == STATUS_OK)
        status = stamps_check_now_and_then(&trainer->workload.mapped_data, err);
    bool is_due = trainer->is_interrupted || (course->wants_checkpoint && course_is_at_rest(course));
    if (status == STATUS_OK && is_due) {
        course->wants_checkpoint = false;
        if (course->state->step != course->checkpointed)
            status = trainer_checkpoint(trainer, err);
    }
    if (status != STATUS_OK || (!trainer->is_pausing && !trainer->is_interrupted))
        return status;

    writer_wait(&trainer->writer);
    return trainer->is_interrupted ? error_set(err, STATUS_INTERRUPTED, "the job was interrupted")
                                   : error_set(err, STATUS_BROKEN, "the workers paused");
}

enum status trainer_fit(struct trainer *trainer, struct error *err)
{
    enum status status = STATUS_OK;
    while (status == STATUS_OK && trainer->course->stage != STAGE_DONE) {
        if (trainer->course->stage != STAGE_BATCH_END)
            status = tidy(trainer, err);
        if (status == STATUS_OK)
            status = run_stage(trainer, err);
    }
    if (status == STATUS_OK)
        writer_wait(&trainer->writer);
    return status;
}
