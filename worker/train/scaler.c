#include "worker/train/scaler.h"

#include "rpc/proto/message.h"

#include <math.h>

enum { STEPS_TO_GROW = 2000 };

static const double first_scale = 0x1p16, least_scale = 0x1p-24, most_scale = 0x1p24;

double scaler_value(const TrainerState *state, const struct plan *plan)
{
    return !plan->scales_loss ? 1 : state->loss_scale ? state->loss_scale->value : first_scale;
}

bool scaler_may_skip(const TrainerState *state, const struct plan *plan)
{
    return plan->scales_loss && scaler_value(state, plan) > least_scale;
}

void scaler_advance(TrainerState *state, const struct plan *plan, bool was_skipped)
{
    if (!plan->scales_loss)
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
