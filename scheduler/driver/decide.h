/* The one way into the core. */
#pragma once

#include "scheduler/state/state.h"

/* Gives the core the event, stores what it decides, and then carries that out. Any job may end, and any link
 * may be cut, so the caller looks them up again. It must not be called from within itself. */
void scheduler_decide(struct scheduler *scheduler, struct event event);

/* Gives the core only the events that have arisen since the last. */
void scheduler_catch_up(struct scheduler *scheduler);

/* Cancels the jobs that are out of time, and gives the core a tick. */
void scheduler_tick(struct scheduler *scheduler);
