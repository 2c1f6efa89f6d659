/* An actor's numbered reports: records, chunks of files, parts of checkpoints and replies. All of a job's are
 * handled in the order in which they arrived, and each is acknowledged only once it has been written. */
#pragma once

#include "scheduler/state/job.h"

/* Takes the report, and handles it in its turn in the job's I/O queue. */
void report_enqueue(struct scheduler *scheduler, uint32_t job, struct worker *worker, ActorReport *report);

/* Tells an attached worker which of its reports have been handled. */
void reports_acknowledge(const struct job *job, const struct worker *worker);

/* Whether so much of a worker's is queued that its stream should be paused. It is resumed when that is no
 * longer so. */
bool reports_are_backed_up(const struct worker *worker);

/* `id` is the worker's, which may be gone. */
void report_take_reply(struct scheduler *scheduler, uint32_t job_id, uint32_t id, const ActorReply *reply);

/* From that stream's `message`, whose report it takes. The stream is paused until that is written. */
void report_enqueue_returned(struct scheduler *scheduler, uint32_t job, uint32_t worker,
                             struct stream *stream);
