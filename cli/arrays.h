/* --array, as Slurm writes it: indices and ranges with commas, a range with a step, and a limit, as in
 * 1,5,10-90:10%4. */
#pragma once

#include "base/error.h"
#include "rpc/proto/scheduler.pb-c.h"

/* The caller calls message_free on *out, even after a failure. */
enum status job_array_parse(const char *text, ArraySpec **out, struct error *err);
