#include "scheduler/driver/dependencies.h"

#include "rpc/proto/message.h"
#include "scheduler/storage/history.h"

#include <string.h>

static void note_outcome(struct scheduler *scheduler, struct job *job, uint32_t awaited,
                         enum job_state outcome)
{
    if (job->awaited == 0)
        return;

    job->awaited = outcome == JOB_SUCCEEDED ? job->awaited - 1 : 0;
    if (job->awaited == 0)
        *APPEND(scheduler->releases, scheduler->release_count) = (struct release){job->id, awaited, outcome};
}

static enum job_state outcome_of(struct scheduler *scheduler, uint32_t id)
{
    JobUpdate *update;
    enum job_state outcome = history_find(scheduler->store, id, &update, &(struct error){0}) == STATUS_OK
                                 ? JOB_SUCCEEDED
                                 : JOB_FAILED;
    while (update && outcome < JOB_CANCELLED && strcmp(update->info->state, job_state_name(outcome)) != 0)
        outcome++;
    message_free(update);
    return outcome;
}

void dependencies_await(struct scheduler *scheduler, struct job *job)
{
    job->awaited = job->submission->n_after;
    for (size_t i = 0; i < job->submission->n_after; i++) {
        uint32_t id = job->submission->after[i];
        struct job *awaited = job_find(scheduler, id);
        if (awaited)
            *APPEND(awaited->dependents.items, awaited->dependents.count) = job->id;
        else
            note_outcome(scheduler, job, id, outcome_of(scheduler, id));
    }
}

void dependencies_note_end(struct scheduler *scheduler, const struct job *job, enum job_state outcome)
{
    for (size_t i = 0; i < job->dependents.count; i++) {
        struct job *dependent = job_find(scheduler, job->dependents.items[i]);
        if (dependent)
            note_outcome(scheduler, dependent, job->id, outcome);
    }
}

static bool continues(const struct release *release)
{
    return release->job == release[-1].job + 1 && release->awaited == release[-1].awaited;
}

/* An array's jobs make one event, and so one transaction. */
bool dependencies_next(struct scheduler *scheduler, struct event *out, struct text *text)
{
    if (scheduler->released == scheduler->release_count) {
        scheduler->released = scheduler->release_count = 0;
        return false;
    }

    struct release first = scheduler->releases[scheduler->released];
    *out = (struct event){EVENT_JOB_RELEASED, .job = first.job};
    while (++scheduler->released < scheduler->release_count &&
           continues(&scheduler->releases[scheduler->released]))
        out->number++;

    text_truncate(text, 0);
    text_printf(text, "it was to run after job %u, which %s", first.awaited,
                first.outcome == JOB_FAILED ? "failed" : "was cancelled");
    out->text = first.outcome == JOB_SUCCEEDED ? NULL : text->data;
    return true;
}
