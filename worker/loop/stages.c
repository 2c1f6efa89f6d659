#include "worker/loop/stages.h"

#include "worker/callbacks/sync.h"

#define NO_CALLBACK_LEFT UINT32_MAX

bool stages_enter(const struct stages *stages, enum stage last, bool condition)
{
    return stages->status == STATUS_OK &&
           (stages->is_seeking ? stages->loop->view.run->stage <= last : condition);
}

static bool begin(struct stages *stages, enum stage stage)
{
    RunState *run = stages->loop->view.run;
    if (!stages_enter(stages, stage, true))
        return false;

    if (!stages->is_seeking)
        run->callback = 0;
    run->stage = stage;
    stages->is_seeking = false;
    return true;
}

bool stages_run(struct stages *stages, enum stage stage, operation_attempt *attempt)
{
    if (!begin(stages, stage))
        return false;
    stages->status = operation_run(stages->loop, attempt, stages->err);
    return stages->status == STATUS_OK;
}

/* The workers sync after each callback, so the next sees what it logged. */
static enum status attempt_next_callback(struct fit_loop *loop, struct error *err)
{
    RunState *run = loop->view.run;
    int hook = stage_hook(run->stage);
    size_t index = callbacks_find(&loop->callbacks, hook, run->callback);
    if (run->stage == STAGE_SETUP || run->stage == STAGE_TEARDOWN)
        loop->callbacks.are_set_up = run->stage == STAGE_SETUP;
    if (index == SIZE_MAX) {
        run->callback = NO_CALLBACK_LEFT;
        return STATUS_OK;
    }

    profile_enter(&loop->profile, PHASE_BETWEEN);
    enum status status = callbacks_fire_one(&loop->callbacks, index, hook, err);
    if (status == STATUS_OK)
        status = sync_requests(&loop->callbacks, hook, err);
    if (status == STATUS_OK)
        run->callback = (uint32_t)index + 1;
    return status;
}

bool stages_fire(struct stages *stages, enum stage stage)
{
    if (!begin(stages, stage))
        return false;
    while (stages->status == STATUS_OK && stages->loop->view.run->callback != NO_CALLBACK_LEFT)
        stages->status = operation_run(stages->loop, attempt_next_callback, stages->err);
    return stages->status == STATUS_OK;
}
