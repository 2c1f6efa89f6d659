/* Runs the stages of the built-in loop. Each is one or more of the engine's operations, so it runs exactly
 * once on every survivor. Training thread only.
 *
 * A newcomer runs the loop from its top, and the stages that are behind the group are passed over. So is all
 * that follows a failure, which leaves the loop itself free of checks. */
#pragma once

#include "worker/loop/operation.h"

/* One way through the loop. It starts with `is_seeking`. */
struct stages {
    struct fit_loop *loop;
    bool is_seeking; /* it has yet to reach the stage that the run state names */
    enum status status;
    struct error *err;
};

/* The test of an `if` or a `while` around stages that end with `last`. It is `condition`, unless they are to
 * be passed over, or have the stage that is sought. */
bool stages_enter(const struct stages *stages, enum stage last, bool condition);

/* These return whether they ran the stage to its end. Firing calls its hook on each callback. */
bool stages_run(struct stages *stages, enum stage stage, operation_attempt *attempt);
bool stages_fire(struct stages *stages, enum stage stage);
