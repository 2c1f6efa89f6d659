/* Brings a worker's callbacks to the state of another worker's, in a reshard. Training thread only. */
#pragma once

#include "worker/callbacks/callbacks.h"

/* Appends a LoopState: the run state, and the callbacks'. Large states go in `files`. */
enum status catch_up_save(struct callbacks *callbacks, struct text *out, struct state_files *files,
                          struct error *err);

/* The run state is already the one in `source`, and `call.files` its files. A newcomer first fires the start
 * hooks that it has missed. */
enum status catch_up_load(struct callbacks *callbacks, const LoopState *source, struct error *err);
