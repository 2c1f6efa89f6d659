/* Appends to a job's journals, which are its events and its ranks' logs, and tells its subscribers. A write
 * that fails, fails the job. None of these waits for the disk to sync. */
#pragma once

#include "scheduler/state/job.h"

/* Sets the time of any record that has none. */
void job_record(struct scheduler *scheduler, struct job *job, Record *const *records, size_t count);

void job_log(struct scheduler *scheduler, struct job *job, uint32_t journal, struct log_entry entry);

/* Adds "[troupe: rank N <what>]" to that rank's log, with the job's secrets masked. */
void job_note(struct scheduler *scheduler, struct job *job, uint32_t rank, const char *what);
