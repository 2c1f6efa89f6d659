#include "worker/optim/loss_scale.h"

#include "rpc/proto/message.h"

#include <math.h>
#include <string.h>

enum { STEPS_TO_GROW = 2000 };

static const double first_scale = 0x1p16, least_scale = 0x1p-24, most_scale = 0x1p24;

bool loss_scale_is_used(const JobSpec *job)
{
    return strcmp(job->trainer->precision, "fp16") == 0;
}

double loss_scale_value(const TrainerState *state, const JobSpec *job)
{
    return !loss_scale_is_used(job) ? 1 : state->loss_scale ? state->loss_scale->value : first_scale;
}

bool loss_scale_may_skip(const TrainerState *state, const JobSpec *job)
{
    return loss_scale_is_used(job) && loss_scale_value(state, job) > least_scale;
}

void loss_scale_advance(TrainerState *state, const JobSpec *job, bool was_skipped)
{
    if (!loss_scale_is_used(job))
        return;
    if (!state->loss_scale) {
        state->loss_scale = message_create(&loss_scale__descriptor);
        state->loss_scale->value = first_scale;
    }

    LossScale *scale = state->loss_scale;
    scale->streak = was_skipped ? 0 : scale->streak + 1;
    scale->value /= was_skipped ? 2 : 1;
    if (scale->streak == STEPS_TO_GROW) {
        scale->value = fmin(scale->value * 2, most_scale);
        scale->streak = 0;
    }
}
