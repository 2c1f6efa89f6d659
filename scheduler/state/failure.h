/* Which worker of a job failed first, and what it last said.
 *
 * When one rank of a command fails, the others soon do, and any of them may be reported first. So failures
 * are ordered by when each began, which is the time of its traceback if it has one. A lost node comes before
 * all others, and an error that only says that a peer went away comes after. */
#pragma once

#include "scheduler/state/job.h"

void failure_note_output(struct worker *worker, const Output *output);

/* Before the core is told. A worker whose failure is known may have had more to say. */
void failure_note_end(struct job *job, struct worker *worker, const ActorEnd *end);

/* When it has started again, or formed a new group. */
void failure_note_survival(struct job *job);

/* Takes an EFFECT_FAILED. */
void failure_record(const struct scheduler *scheduler, struct job *job, const struct effect *effect);
