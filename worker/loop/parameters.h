/* Bringing the parameters up to date, after an update or after what callbacks have asked for. Training thread
 * only. */
#pragma once

#include "worker/loop/fit_loop.h"

/* The last part of an operation that has changed the weights. It never returns STATUS_BROKEN: the next
 * boundary then recovers, and gathers again. */
enum status parameters_refresh(struct fit_loop *loop, struct error *err);

/* That may leave its gather under way. Before a boundary, this waits for it unless a pass will. The boundary
 * notices a failure. */
void parameters_finish_gather(struct fit_loop *loop);

/* Whether the hooks up to the latest have asked for changes of the weights. */
static inline bool parameters_await_changes(const struct fit_loop *loop)
{
    return weight_changes_are_due(&loop->callbacks.call.changes, loop->callbacks.call.number);
}

/* The vote on those, and then the changes. */
enum status parameters_change(struct fit_loop *loop, struct error *err);

/* The same as an operation of its own, which comes before the one under way. So it returns STATUS_RETRY where
 * it succeeds, and the hooks that have fired are then skipped. */
enum status parameters_change_first(struct fit_loop *loop, struct error *err);
