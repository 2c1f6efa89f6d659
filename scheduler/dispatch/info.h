/* Jobs, as clients are shown them. The caller calls message_free on each result. */
#pragma once

#include "scheduler/state/job.h"

/* A job that is being finalized is shown as it was before its end. The second gives what is stored then. */
JobUpdate *job_describe(struct scheduler *scheduler, struct job *job);
JobUpdate *job_describe_end(struct scheduler *scheduler, struct job *job);

/* Of a live job or an ended one. *out is NULL after a failure. */
enum status job_look_up(struct scheduler *scheduler, uint32_t id, JobUpdate **out, struct error *err);
