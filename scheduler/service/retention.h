/* What the scheduler keeps, and for how long. A job's results stay until their owner has fetched or removed
 * them, so when the disk fills up, all that the scheduler can do is say so. */
#pragma once

#include "scheduler/service/request.h"

/* Starts to remove uploads that nobody has used lately, and the oldest jobs whose results have been fetched.
 */
void retention_sweep(struct scheduler *scheduler);

extern const struct unary unary_mark_fetched, unary_remove;
