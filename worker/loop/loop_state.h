/* The built-in loop's state, as the engine reaches it: the run state, and the callbacks'. */
#pragma once

#include "worker/loop/fit_loop.h"

/* It borrows `loop`, whose workload and fingerprint are loaded. */
struct elastic_client loop_state_client(struct fit_loop *loop);
