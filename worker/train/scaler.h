/* The loss scale of fp16, as in torch.amp.GradScaler: it halves when a step overflows, which is then skipped,
 * and doubles after many that do not. It is a power of two, so undoing it is exact. */
#pragma once

#include "rpc/proto/checkpoint.pb-c.h"
#include "worker/train/plan.h"

/* 1 at any other precision. */
double scaler_value(const TrainerState *state, const struct plan *plan);

/* Whether a step that overflows is skipped. Once no scale has helped, it is not. */
bool scaler_may_skip(const TrainerState *state, const struct plan *plan);

void scaler_advance(TrainerState *state, const struct plan *plan, bool was_skipped);
