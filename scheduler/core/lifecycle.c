/* The lifecycle of a job of any kind: its workers start, fail and stop, and it ends or is requeued. */
#include "base/memory.h"
#include "scheduler/core/capacity.h"
#include "scheduler/core/step.h"

#include <stdlib.h>

size_t job_count_staying(const struct core_job *job)
{
    size_t count = 0;
    for (size_t i = 0; i < job->worker_count; i++)
        count += worker_stays(job->workers[i]);
    return count;
}

void job_set_cause(struct core_job *job, char *cause)
{
    free(job->cause);
    job->cause = cause;
}

void worker_note_failure(struct step *step, const struct core_worker *worker, const char *cause)
{
    struct effect *effect = emit(step, EFFECT_FAILED, worker);
    effect->number = worker->job->is_stopping;
    effect->text = string_copy(cause);
}

void worker_spawn(struct step *step, struct core_worker *worker)
{
    worker->state = WORKER_SPAWNED;
    emit(step, EFFECT_SPAWN, worker);
}

/* Workers of one node become adjacent, and otherwise keep their order. */
static void sort_by_node(struct core *core, struct core_job *job)
{
    struct core_worker **workers = job->workers;
    for (size_t i = job->worker_count; i-- > 0;)
        core->nodes[workers[i]->node].mark = (uint32_t)i;
    for (size_t i = 1; i < job->worker_count; i++) {
        struct core_worker *worker = workers[i];
        size_t at = i;
        for (; at > 0 && core->nodes[workers[at - 1]->node].mark > core->nodes[worker->node].mark; at--)
            workers[at] = workers[at - 1];
        workers[at] = worker;
    }
    for (size_t i = 0; i < job->worker_count; i++)
        core->nodes[workers[i]->node].mark = 0;
}

/* A new worker's rank only names its log, until it joins a generation. */
static uint32_t free_rank(const struct core_job *job, size_t ranked)
{
    bool is_taken[CORE_MAX_WORKERS] = {false};
    for (size_t i = 0; i < ranked; i++)
        if (worker_stays(job->workers[i]) && job->workers[i]->rank < CORE_MAX_WORKERS)
            is_taken[job->workers[i]->rank] = true;

    uint32_t rank = 0;
    while (rank + 1 < CORE_MAX_WORKERS && is_taken[rank])
        rank++;
    return rank;
}

void job_launch(struct step *step, struct core_job *job, size_t first_new)
{
    if (job->state == JOB_QUEUED) {
        sort_by_node(step->core, job);
        if (job->demand.kind == KIND_COMMAND)
            attempt_begin(step, job);
        array_count_running(step->core, job, 1);
        job->world_size = (uint32_t)job->worker_count;
        job->finished = 0;
        job->has_failed_rank = false;
    }

    for (size_t i = first_new; i < job->worker_count; i++) {
        struct core_worker *worker = job->workers[i];
        worker->id = job->next_worker++;
        worker->rank = job->state == JOB_QUEUED ? (uint32_t)i : free_rank(job, i);
        worker->placed_at = worker->heard = step->now;
        if (job->demand.kind != KIND_GROUP && (job->demand.kind != KIND_COMMAND || i == 0))
            worker_spawn(step, worker);
    }
    job->state = JOB_RUNNING;
    job_touch(step, job);
}

/* A second order can only shorten the grace. One with no process is freed when its job is reconciled. */
void worker_stop(struct step *step, struct core_worker *worker, int64_t grace_ms)
{
    if (worker->state == WORKER_STOPPING && grace_ms >= worker->grace_ms)
        return;

    worker->grace_ms = grace_ms;
    worker->stopped_at = step->now;
    worker->is_leaving = true;
    if (worker->state != WORKER_RESERVED) {
        worker->state = WORKER_STOPPING;
        emit(step, EFFECT_STOP, worker)->number = grace_ms;
    }
    job_touch(step, worker->job);
}

int64_t job_grace(const struct core_job *job)
{
    return job->demand.kind == KIND_TRAINING ? CORE_UNTIL_STALLED : job->demand.stop_timeout_ms;
}

/* Only a worker that has a checkpoint to write shows its progress. */
static int64_t training_grace(const struct core_worker *worker)
{
    if (worker->may_hold_state && !worker->is_done)
        return CORE_UNTIL_STALLED;
    return worker->has_attached ? worker->job->demand.stop_timeout_ms : CORE_FAILURE_GRACE_MS;
}

void job_stop(struct step *step, struct core_job *job, enum job_state ending, int64_t grace_ms)
{
    job->progressed_at = job->is_stopping ? job->progressed_at : step->now;
    job->is_stopping = true;
    job->ending = ending;
    job_touch(step, job);

    /* A whole group that is interrupted takes a checkpoint first. */
    if (job->demand.kind == KIND_TRAINING && (ending == JOB_FAILED || job->phase != GROUP_TRAINING))
        training_abort(step, job);
    for (size_t i = 0; i < job->worker_count; i++)
        worker_stop(step, job->workers[i],
                    grace_ms == CORE_UNTIL_STALLED ? training_grace(job->workers[i]) : grace_ms);
    for (struct core_job *actor = job->actors; actor; actor = actor->after)
        job_fail(step, actor, STATUS_FAILED, string_format("its placement group %u was removed", job->id));
}

/* The first cause stands. */
void job_fail(struct step *step, struct core_job *job, enum status status, char *error)
{
    if (job->error) {
        free(error);
        return;
    }
    job->error = error;
    job->status = status;
    job_stop(step, job, JOB_FAILED,
             job_runs_command(job) ? job->demand.stop_timeout_ms : CORE_FAILURE_GRACE_MS);
}

void job_fail_write(struct step *step, struct core_job *job, char *why)
{
    job->has_failed_rank = false;
    if (job->error) {
        char *both = string_format("%s; %s", job->error, why);
        free(job->error);
        job->error = both;
    }
    job_fail(step, job, STATUS_FAILED, why);
}

void job_cancel(struct step *step, struct core_job *job, char *why, int64_t grace_ms)
{
    bool is_decided = job->is_stopping && job->ending != JOB_QUEUED;
    if (is_decided) {
        free(why);
    } else {
        job->error = why;
        job->status = STATUS_INTERRUPTED;
    }
    job->has_failed_rank = false;
    job_stop(step, job, is_decided ? job->ending : JOB_CANCELLED, grace_ms);
}

void job_requeue(struct step *step, struct core_job *job, char *why)
{
    if (job->is_stopping || job->phase == GROUP_FINISHING) {
        free(why);
        return;
    }
    job_set_cause(job, why);
    job_stop(step, job, JOB_QUEUED, job_grace(job));
}

/* Workers that die together, as with their node, are one failure. */
bool job_count_failure(struct step *step, struct core_job *job, const struct core_worker *worker, char *cause)
{
    if (job->step > job->furthest_step) {
        job->furthest_step = job->step;
        job->failures = 0;
    }
    bool is_same_failure = worker && job->demand.kind == KIND_TRAINING && job->failures > 0 &&
                           worker->serial <= job->placements_at_failure &&
                           step->now - job->failed_at < CORE_FAILURE_WINDOW_MS;
    if (!is_same_failure) {
        job->failures++;
        job->failed_at = step->now;
        job->placements_at_failure = step->core->placements;
    }

    bool survives = job->failures <= job->demand.max_restarts;
    if (survives) {
        job->restarts += !is_same_failure;
        job_set_cause(job, cause);
    } else if (job->demand.max_restarts == 0) {
        job_fail(step, job, STATUS_FAILED, cause);
    } else {
        job_fail(step, job, STATUS_FAILED,
                 string_format("%s; that is failure %u in a row, and %u restart%s allowed", cause,
                               job->failures, job->demand.max_restarts,
                               job->demand.max_restarts == 1 ? " is" : "s are"));
        free(cause);
    }
    return survives;
}

void job_excuse_failure(struct core_job *job, char *cause)
{
    job->restarts++;
    job_set_cause(job, cause);
}

void worker_fail(struct step *step, struct core_worker *worker, enum status status, enum call call,
                 const char *error)
{
    struct core_job *job = worker->job;
    bool is_training = job->demand.kind == KIND_TRAINING, is_own = status != STATUS_UNANIMOUS;
    char *cause =
        is_training && is_own ? string_format("rank %u: %s", worker->rank, error) : string_copy(error);
    if (is_own)
        worker_note_failure(step, worker, cause);

    /* A process whose GPU has failed is as good as dead, and a new one may do better on the same node. */
    bool is_lost = is_training && status == STATUS_DEVICE_FAULT;
    bool is_ending = job->is_stopping || job->phase == GROUP_FINISHING;
    if (is_lost)
        step->core->nodes[worker->node].faulty_gpus |= worker->gpus;
    if (is_lost && is_ending) {
        training_lose(step, worker, cause);
        return;
    }

    /* A file that is missing is invalid input too, but our own workers open theirs as they prepare. */
    bool is_refusal = status == STATUS_INVALID && (call != CALL_PREPARE || job->demand.has_programs);
    enum error_kind kind = is_refusal ? ERROR_REFUSAL : is_lost ? ERROR_OF_DEVICE : ERROR_ORDINARY;
    bool is_nodes = is_own && !is_ending && blame_error(step, worker, cause, kind);
    cause = is_own ? cause_with_node(step->core, worker, cause) : cause;
    if (!is_nodes && !is_lost) {
        job_fail(step, job, status == STATUS_INVALID ? STATUS_INVALID : STATUS_FAILED, cause);
        return;
    }

    if (is_nodes)
        job_excuse_failure(job, cause);
    else if (!job_count_failure(step, job, worker, cause))
        return;

    if (is_training)
        training_evict(step, worker,
                       job_runs_command(job) ? job->demand.stop_timeout_ms : CORE_FAILURE_GRACE_MS);
    else
        job_stop(step, job, JOB_QUEUED, CORE_FAILURE_GRACE_MS);
}

static bool is_elastic(const struct core_job *job)
{
    return job->demand.min_workers < job->demand.max_workers;
}

void worker_drain(struct step *step, struct core_worker *worker, char *why)
{
    struct core_job *job = worker->job;
    if (!worker_stays(worker) || job->is_stopping) {
        free(why);
    } else if (job->demand.kind == KIND_TRAINING || job->demand.kind == KIND_GROUP) {
        worker->is_leaving = true;
        job_set_cause(job, why);
        job_touch(step, job);
    } else if (is_elastic(job) || job->demand.max_restarts > 0) {
        job_requeue(step, job, why);
    } else {
        job_fail(step, job, STATUS_FAILED, why);
    }
}

static void release(struct step *step, struct core_worker *worker)
{
    job_touch(step, worker->job);
    if (worker->seat)
        job_touch(step, worker->seat->job);
    capacity_release(step->core, worker);
}

/* When a node is lost, its peers' ranks fail before we learn of the loss. That was no failure of the job. */
static void undo_rank_failure(struct core_job *job, char *cause)
{
    job->restarts -= job->ending == JOB_QUEUED;
    job->failures--;
    job->has_failed_rank = false;
    job->ending = JOB_QUEUED;
    job->status = STATUS_OK;
    job->exit_code = 0;
    free(job->error);
    job->error = NULL;
    job_set_cause(job, cause);
}

/* Whether it runs again elsewhere, even if no restart is allowed. An elastic command restarts anyway. */
static bool moves(struct step *step, const struct core_worker *worker, const char *failure, int exit_code)
{
    if (step->core->nodes[worker->node].state != NODE_UP)
        return false;
    return is_elastic(worker->job) ? command_blame_node(step, worker, failure, exit_code)
                                   : worker->has_error && blame_error(step, worker, failure, ERROR_ORDINARY);
}

/* Of a command or an actor. An elastic command that loses a node has not failed, but shrinks. */
static void take_failure(struct step *step, struct core_worker *worker, char *failure, int exit_code)
{
    struct core_job *job = worker->job;
    bool is_resized = job->demand.kind == KIND_COMMAND && is_elastic(job) &&
                      step->core->nodes[worker->node].state != NODE_UP;
    worker_note_failure(step, worker, failure);
    if (is_resized && job->has_failed_rank) {
        undo_rank_failure(job, failure);
    } else if (is_resized || job->is_stopping) {
        job_requeue(step, job, failure);
    } else if (moves(step, worker, failure, exit_code)) {
        job_excuse_failure(job, cause_with_node(step->core, worker, failure));
        job_stop(step, job, JOB_QUEUED, job_grace(job));
    } else {
        if (blame_crash(step, worker, failure))
            job_stop(step, job, JOB_QUEUED, job_grace(job));
        else
            job->exit_code = exit_code;
        job->has_failed_rank = true;
    }
}

void worker_end(struct step *step, struct core_worker *worker, char *failure, int exit_code)
{
    struct core_job *job = worker->job;
    bool had_ended = worker->has_ended;
    worker->has_ended = true;
    job_touch(step, job);
    if (!had_ended && job->demand.kind == KIND_TRAINING && !worker->is_done) {
        training_lose(step, worker, failure);
        return;
    }

    if (worker->state != WORKER_STOPPING) {
        worker->state = WORKER_STOPPING;
        worker->grace_ms = job_grace(job); /* for what it has left running */
    }
    if (failure && !had_ended && worker->is_main)
        job_set_cause(job, failure);
    else if (failure && !had_ended && !worker->is_done && job->demand.kind != KIND_GROUP)
        take_failure(step, worker, failure, exit_code);
    else
        free(failure);
}

/* Work that is done is not done again, even if a restart was ordered before the report arrived. */
void worker_finish(struct step *step, struct core_worker *worker)
{
    struct core_job *job = worker->job;
    job->finished += !worker->has_ended;
    avoidance_note_success(&step->core->nodes[worker->node]);
    worker_end(step, worker, NULL, 0);
    if (job->finished == job->world_size && job->is_stopping && job->ending == JOB_QUEUED)
        job->ending = JOB_SUCCEEDED;
}

void worker_lose(struct step *step, struct core_worker *worker, char *failure, int exit_code)
{
    struct core_job *job = worker->job;
    bool lacks_files = failure && worker->owes_files;
    bool is_over =
        job->is_stopping ? job->ending != JOB_QUEUED : job->finished == job->world_size || job->has_run_end;
    if (lacks_files && is_over) {
        job_fail_write(
            step, job,
            string_format("%s, after it had ended but before all its files were returned; "
                          "the node keeps them in its --work folder, and returns them when it is back",
                          failure));
        free(failure);
    } else if (lacks_files && job->demand.kind == KIND_COMMAND) {
        take_failure(step, worker, failure, exit_code);
    } else {
        worker_end(step, worker, failure, exit_code);
    }
    release(step, worker);
}

static void set_listed(struct job_list *list, struct core_job *job, size_t offset, bool is_listed)
{
    size_t *at = (size_t *)(void *)((char *)job + offset);
    if (is_listed && !*at) {
        *APPEND(list->items, list->count) = job;
        *at = list->count;
    } else if (!is_listed && *at) {
        struct core_job *last = list->items[*at - 1] = list->items[list->count - 1];
        *(size_t *)(void *)((char *)last + offset) = *at;
        *at = 0;
        list->count--;
    }
}

void job_update_lists(struct core *core, struct core_job *job)
{
    enum job_kind kind = job->demand.kind;
    bool runs = job->state == JOB_RUNNING,
         waits = job->state == JOB_QUEUED && !job->is_stopping && !job->demand.group && !job->demand.is_held;
    size_t staying = job_count_staying(job);

    /* A command that has ranks that are done is near its end, and does not start again. */
    bool can_grow = kind == KIND_COMMAND ? staying == job->world_size : job->phase != GROUP_FINISHING;
    bool is_below_target = runs && !job->is_stopping && can_grow && staying < job->target;
    core->needs_pass |= is_below_target && !job->below_target_at;
    set_listed(&core->below_target, job, offsetof(struct core_job, below_target_at), is_below_target);
    set_listed(&core->preemptible, job, offsetof(struct core_job, preemptible_at),
               runs && (kind == KIND_TRAINING || is_elastic(job)));
    set_listed(&core->suspicious, job, offsetof(struct core_job, suspicious_at),
               !job_has_ended(job) && job_is_suspicious(job));

    if (waits && !job->queue)
        queue_add(core, job);
    else if (!waits && job->queue)
        queue_remove(core, job);
}

static bool is_occupied(const struct core_job *group, const struct core_worker *seat)
{
    for (const struct core_job *actor = group->actors; actor; actor = actor->after)
        if (actor->worker_count > 0 && actor->workers[0]->seat == seat)
            return true;
    return false;
}

static void finish_stopping(struct step *step, struct core_job *job)
{
    if (job->state == JOB_RUNNING)
        array_count_running(step->core, job, -1);
    job->state = job->ending;
    job->is_stopping = false;
    job->phase = GROUP_BROKEN;
    job_touch(step, job);
    if (job->demand.group)
        job_touch(step, core_job(step->core, job->demand.group));
    if (!job_has_ended(job)) {
        avoidance_renew(step, job);
        return;
    }

    if (job->demand.group)
        group_remove(step->core, job);
    emit(step, EFFECT_ENDED, NULL)->job = job->id;
}

void job_reconcile(struct step *step, struct core_job *job)
{
    for (size_t i = job->worker_count; i-- > 0;)
        if (job->workers[i]->state == WORKER_RESERVED && job->workers[i]->is_leaving &&
            !is_occupied(job, job->workers[i]))
            release(step, job->workers[i]);

    enum job_kind kind = job->demand.kind;
    cancellation_resume(step, job);
    if (job->state == JOB_RUNNING && !job->is_stopping) {
        if (kind == KIND_TRAINING)
            training_reconcile(step, job);
        else if (kind == KIND_GROUP)
            group_seat_actors(step, job);
        else if (job->worker_count == 0)
            job_stop(step, job, JOB_SUCCEEDED, 0);
    }

    if (job->is_stopping && job->worker_count == 0 && !job->actors)
        finish_stopping(step, job);
}
