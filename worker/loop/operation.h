/* How the built-in loop drives the elastic engine. Its position is all in the run state, so a newcomer can
 * enter before any of its operations, and each begins at a boundary. Training thread only. */
#pragma once

#include "worker/loop/fit_loop.h"

/* Makes one attempt, with its vote, and changes the run state only if that passes. It may return
 * STATUS_BROKEN or STATUS_RETRY. */
typedef enum status operation_attempt(struct fit_loop *loop, struct error *err);

/* Does what is due at the boundary, then attempts the operation until it succeeds, and ticks the run's clock.
 */
enum status operation_run(struct fit_loop *loop, operation_attempt *attempt, struct error *err);
