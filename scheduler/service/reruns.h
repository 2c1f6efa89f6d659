/* What a job was submitted with, whether it lives or has ended: the call Original, and what a rerun takes. */
#pragma once

#include "scheduler/service/request.h"
#include "scheduler/state/job.h"

extern const struct unary unary_original;

/* These two run on an I/O thread, with the turn in that job's queue. `live` is the job, or NULL if it has
 * ended. */

/* The values of its --env are there only if it lives. On success the caller calls message_free. */
enum status original_of_job(const struct scheduler *scheduler, uint32_t id, const struct job *live,
                            Submission **out, struct error *err);

/* Gives the submission the files of its `rerun_of`, and the value of each --env that it only names. */
enum status rerun_complete(const struct scheduler *scheduler, Submission *submission, const struct job *live,
                           struct error *err);
