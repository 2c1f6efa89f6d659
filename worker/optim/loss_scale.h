/* The loss scale of fp16, as in torch.amp.GradScaler: it halves when a step overflows, which is then skipped,
 * and doubles after many that do not. It is a power of two, so undoing it is exact. */
#pragma once

#include "rpc/proto/checkpoint.pb-c.h"
#include "rpc/proto/job.pb-c.h"

#include <stdbool.h>

bool loss_scale_is_used(const JobSpec *job);

/* 1 at any other precision. */
double loss_scale_value(const TrainerState *state, const JobSpec *job);

/* Whether a step that overflows is skipped. Once no scale has helped, it is not. */
bool loss_scale_may_skip(const TrainerState *state, const JobSpec *job);

void loss_scale_advance(TrainerState *state, const JobSpec *job, bool was_skipped);
