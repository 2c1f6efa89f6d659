/* A training job whose workers are a command's programs. It differs from other training at its two ends.
 *
 * It starts as a command, and the first program that attaches makes it training. Its programs have work of
 * their own after the last step, such as saving the model, so it succeeds only once the main one has exited
 * with success. If that one is lost, one worker restores the last checkpoint and runs the program's end. */
#include "base/memory.h"
#include "base/signals.h"
#include "scheduler/core/step.h"

#include <signal.h>
#include <stdlib.h>

#define ADVICE_TO_ATTACH "every rank must make a troupe.Loop, Strategy or Trainer"

/* Attaching */

static void become_training(struct step *step, struct core_job *job, const struct demand *demand)
{
    job->demand.kind = KIND_TRAINING;
    job->demand.has_programs = true;
    job->demand.timeout_ms = demand->timeout_ms;
    job->demand.stop_timeout_ms = demand->stop_timeout_ms;
    job->demand.stall_timeout_ms = demand->stall_timeout_ms;
    job->demand.straggler_ratio = demand->straggler_ratio;
    job->demand.max_restarts = demand->max_restarts;
    if (job->finished > 0)
        job_fail(step, job, STATUS_FAILED,
                 string_format("%u of %u ranks exited without attaching, and another has attached; %s",
                               job->finished, job->world_size, ADVICE_TO_ATTACH));
}

void programs_take_attach(struct step *step, struct core_worker *worker, const struct event *event)
{
    struct core_job *job = worker->job;
    if (worker->state == WORKER_STOPPING)
        return;

    worker->has_attached = true;
    worker->progressed_at = worker->moved_at = worker->active_at = step->now;
    job_touch(step, job);
    if (event->text && job->demand.kind == KIND_TRAINING)
        worker_fail(step, worker, STATUS_INVALID, CALL_PREPARE, event->text);
    else if (event->text)
        job_fail(step, job, STATUS_INVALID, string_copy(event->text));
    else if (job->demand.kind == KIND_COMMAND)
        become_training(step, job, &event->demand);
}

/* The ranks of one node are adjacent. */
void programs_rank_nodes(struct core_job *job)
{
    uint32_t *nodes = memory_new(job->world_size, sizeof *nodes);
    for (size_t i = 0; i < job->worker_count; i++)
        if (job->workers[i]->is_member && job->workers[i]->rank < job->world_size)
            nodes[job->workers[i]->rank] = job->workers[i]->node;

    job->former_node_count = 0;
    for (uint32_t rank = 0; rank < job->world_size; rank++)
        if (rank == 0 || nodes[rank] != nodes[rank - 1])
            *APPEND(job->former_nodes, job->former_node_count) = nodes[rank];
    free(nodes);
}

/* The end of training */

void programs_note_done(struct core_worker *worker, bool is_main)
{
    if (!worker->has_entered) /* its reply has overtaken rank 0's report */
        training_note_entered(worker->job);
    worker->is_done = true;
    worker->is_main = is_main;
}

/* An abort would cost a worker that is still in the last vote its part in the end. */
static bool is_awaited(const struct core_worker *worker)
{
    return worker->state == WORKER_READY && worker->has_entered && worker->is_train_pending;
}

static void stop_newcomers(struct step *step, struct core_job *job)
{
    for (size_t i = 0; i < job->worker_count; i++)
        if (is_awaited(job->workers[i]))
            return;

    for (size_t i = 0; i < job->worker_count; i++) {
        struct core_worker *worker = job->workers[i];
        if (!worker->is_done && worker->state != WORKER_STOPPING) {
            training_abort(step, job);
            worker_stop(step, worker, worker->has_attached ? CORE_SUCCESS_GRACE_MS : CORE_FAILURE_GRACE_MS);
        }
    }
}

static void want_one_worker(struct core_job *job)
{
    job->target = job->demand.min_workers = job->demand.max_workers = 1;
}

static void repeat_end(struct step *step, struct core_job *job)
{
    char *cause = string_format("%s before the program's end was run",
                                job->cause ? job->cause : "the main worker was lost");
    if (!job_count_failure(step, job, NULL, cause))
        return;

    job->repeats_end = true;
    want_one_worker(job);
    job_stop(step, job, JOB_QUEUED, 0);
}

void programs_reconcile_end(struct step *step, struct core_job *job)
{
    if (job->worker_count > 0)
        stop_newcomers(step, job);
    else if (job->has_run_end)
        blame_finish(step, job, 0);
    else
        repeat_end(step, job);
}

/* Exits */

void programs_take_finish(struct step *step, struct core_worker *worker)
{
    struct core_job *job = worker->job;
    bool counts = worker->state != WORKER_STOPPING && job->phase != GROUP_FINISHING;
    job->has_run_end |= worker->is_main && !worker->has_ended;
    if (counts && !worker->has_attached)
        job_fail(step, job, STATUS_FAILED,
                 string_format("rank %u exited without attaching, and another has attached; %s", worker->rank,
                               ADVICE_TO_ATTACH));
    worker_end(step, worker,
               counts ? string_format("rank %u exited before training ended", worker->rank) : NULL, 0);
}

void programs_take_end(struct step *step, struct core_worker *worker, const struct event *event,
                       char *failure)
{
    struct core_job *job = worker->job;
    int exit_code = (int)event->number;
    bool has_obeyed = worker->state == WORKER_STOPPING && exit_signal(exit_code) == SIGTERM;
    bool has_failed = failure && worker->is_done && !exit_signal(exit_code) && !job->is_stopping;
    if (has_obeyed) {
        free(failure);
        failure = NULL;
    }

    worker_end(step, worker, failure ? string_copy(failure) : NULL, exit_code);
    if (has_failed) {
        worker_note_failure(step, worker, failure);
        job->exit_code = exit_code;
        job_fail(step, job, STATUS_FAILED, failure);
    } else {
        free(failure);
    }
}

/* Which calls are pending is not stored. A worker that has replied says so again when it connects. */
void programs_resume(struct core_job *job)
{
    if (job->repeats_end)
        want_one_worker(job);
    for (size_t i = 0; i < job->worker_count; i++)
        job->workers[i]->is_train_pending = job->workers[i]->has_entered && !job->workers[i]->is_done;
}
