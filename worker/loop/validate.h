/* Validation: every sample once, in batches that are split by sample. It is one operation, which starts over
 * if a worker is lost. Training thread only. */
#pragma once

#include "worker/loop/fit_loop.h"

enum status validate_attempt(struct fit_loop *loop, struct error *err);
