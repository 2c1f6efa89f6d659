/* What actors, training workers among them, are told. An order to one that is not connected is dropped, and
 * the core gives it again when the actor is back. */
#pragma once

#include "scheduler/state/state.h"

/* An ActorCall's id is its generation times this, plus its enum call. */
enum { CALLS_PER_GENERATION = 4 };

void order_call(struct scheduler *scheduler, const struct core_worker *worker, enum call which);
void order_program_stop(struct scheduler *scheduler, const struct core_worker *worker);
void order_program_signal(struct scheduler *scheduler, const struct core_worker *worker, int signal);
void order_stack_dump(struct scheduler *scheduler, const struct core_worker *worker);
void order_stop_request(struct scheduler *scheduler, const struct core_worker *worker);
