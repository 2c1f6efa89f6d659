/* The operation in which the workers learn of each other's requests. It ends the attempt in which their hooks
 * fired, so it may return all that elastic_vote may. `hook` is the one that it follows, for errors. Training
 * thread only. */
#pragma once

#include "worker/callbacks/callbacks.h"

/* Applies the requests of all to the run state. */
enum status sync_requests(struct callbacks *callbacks, int hook, struct error *err);

/* Applies nothing, but sets *rate if any of them sets a learning rate. */
enum status sync_rate(struct callbacks *callbacks, int hook, double *rate, struct error *err);
