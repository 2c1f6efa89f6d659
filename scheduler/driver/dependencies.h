/* --after: a job is held until each job that it names has succeeded, and has all its results.
 *
 * Nothing of this is stored, since it follows from how those jobs ended. One that has been removed must have
 * succeeded, because its failure would have reached the core before that. */
#pragma once

#include "scheduler/state/job.h"

/* What the core is yet to be told. */
struct release {
    uint32_t job;
    uint32_t awaited;       /* the one that did not succeed, */
    enum job_state outcome; /* unless this says so */
};

/* For a job that has just been added, or restored. */
void dependencies_await(struct scheduler *scheduler, struct job *job);

/* For a job that is about to be destroyed. */
void dependencies_note_end(struct scheduler *scheduler, const struct job *job, enum job_state outcome);

/* Takes the next event for the core, if there is one. It borrows `text`, which the caller frees. */
bool dependencies_next(struct scheduler *scheduler, struct event *out, struct text *text);
