/* One training step, in two operations. Training thread only. */
#pragma once

#include "worker/loop/fit_loop.h"

/* Backward, reduce, vote, update, gather. */
enum status step_attempt(struct fit_loop *loop, struct error *err);

/* on_train_batch_end, and the requests of all the step's hooks. */
enum status step_attempt_end(struct fit_loop *loop, struct error *err);
