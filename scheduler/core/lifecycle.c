/* A job's life, whatever its kind: its workers start, fail and stop, and it ends or goes back to the queue.
 */
#include "base/memory.h"
#include "scheduler/core/room.h"
#include "scheduler/core/step.h"

#include <stdlib.h>

size_t job_staying(const struct core_job *job)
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

/* A newcomer's is only for its log, until it joins a generation. */
static uint32_t free_rank(const struct core_job *job, size_t ranked)
{
    bool is_taken[CORE_MOST_WORKERS] = {false};
    for (size_t i = 0; i < ranked; i++)
        if (worker_stays(job->workers[i]) && job->workers[i]->rank < CORE_MOST_WORKERS)
            is_taken[job->workers[i]->rank] = true;

    uint32_t rank = 0;
    while (rank + 1 < CORE_MOST_WORKERS && is_taken[rank])
        rank++;
    return rank;
}

static void remember_nodes(struct core_job *job)
{
    job->former_node_count = 0;
    for (size_t i = 0; i < job->worker_count; i++)
        if (i == 0 || job->workers[i]->node != job->workers[i - 1]->node)
            *APPEND(job->former_nodes, job->former_node_count) = job->workers[i]->node;
}

void job_launch(struct step *step, struct core_job *job, size_t first_new)
{
    if (job->state == JOB_QUEUED) {
        sort_by_node(step->core, job);
        job->world_size = (uint32_t)job->worker_count;
        job->finished = 0;
        job->blames_rank = false;
    }
    if (job->demand.kind == KIND_COMMAND)
        remember_nodes(job);

    for (size_t i = first_new; i < job->worker_count; i++) {
        struct core_worker *worker = job->workers[i];
        worker->id = job->next_worker++;
        worker->rank = job->state == JOB_QUEUED ? (uint32_t)i : free_rank(job, i);
        worker->heard = step->now;
        if (job->demand.kind != KIND_GROUP && (job->demand.kind != KIND_COMMAND || i == 0))
            worker_spawn(step, worker);
    }
    job->state = JOB_RUNNING;
    job_touch(step, job);
}

/* A second order can only hasten it. One with no process is freed when its job settles. */
void worker_stop(struct step *step, struct core_worker *worker, int64_t grace_ms)
{
    if (worker->state == WORKER_STOPPING && grace_ms >= worker->grace_ms)
        return;

    worker->grace_ms = grace_ms;
    worker->is_leaving = true;
    if (worker->state != WORKER_HELD) {
        worker->state = WORKER_STOPPING;
        emit(step, EFFECT_STOP, worker)->number = grace_ms;
    }
    job_touch(step, worker->job);
}

int64_t job_grace(const struct core_job *job)
{
    return job->demand.kind == KIND_TRAINING ? CORE_UNTIL_STALLED : job->demand.stop_timeout_ms;
}

void job_stop(struct step *step, struct core_job *job, enum job_state ending, int64_t grace_ms)
{
    job->progressed_at = job->is_stopping ? job->progressed_at : step->now;
    job->is_stopping = true;
    job->ending = ending;
    job_touch(step, job);

    /* A whole group that is interrupted takes a checkpoint first. */
    if (job->demand.kind == KIND_TRAINING && (ending == JOB_FAILED || job->phase != GROUP_TRAINING))
        training_break(step, job);
    for (size_t i = 0; i < job->worker_count; i++) {
        bool has_nothing_to_save = grace_ms == CORE_UNTIL_STALLED && !job->workers[i]->has_served;
        worker_stop(step, job->workers[i], has_nothing_to_save ? CORE_FAILURE_GRACE_MS : grace_ms);
    }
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
             job->demand.kind == KIND_COMMAND ? job_grace(job) : CORE_FAILURE_GRACE_MS);
}

void job_lose_results(struct step *step, struct core_job *job, char *why)
{
    job->blames_rank = false;
    if (job->error) {
        char *both = string_format("%s; %s", job->error, why);
        free(job->error);
        job->error = both;
    }
    job_fail(step, job, STATUS_FAILED, why);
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
bool job_survives(struct step *step, struct core_job *job, const struct core_worker *worker, char *cause)
{
    if (job->step > job->furthest) {
        job->furthest = job->step;
        job->failures = 0;
    }
    bool is_echo = worker && job->demand.kind == KIND_TRAINING && job->failures > 0 &&
                   worker->serial <= job->placements_at_failure &&
                   step->now - job->failed_at < CORE_SUSPICION_MS;
    if (!is_echo) {
        job->failures++;
        job->failed_at = step->now;
        job->placements_at_failure = step->core->placements;
    }

    bool survives = job->failures <= job->demand.max_restarts;
    if (survives) {
        job->restarts += !is_echo;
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

static bool is_elastic(const struct core_job *job)
{
    return job->demand.least < job->demand.most;
}

void worker_dismiss(struct step *step, struct core_worker *worker, char *why)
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
    room_release(step->core, worker);
}

/* Ranks fail when a peer's node goes, and sooner than we can know of that. */
static void acquit_rank(struct core_job *job, char *cause)
{
    job->restarts -= job->ending == JOB_QUEUED;
    job->failures--;
    job->blames_rank = false;
    job->ending = JOB_QUEUED;
    job->status = STATUS_OK;
    job->exit_code = 0;
    free(job->error);
    job->error = NULL;
    job_set_cause(job, cause);
}

/* Of a command or an actor. An elastic command that loses a node has not failed, but shrinks. */
static void count_failure(struct step *step, struct core_worker *worker, char *fault, int exit_code)
{
    struct core_job *job = worker->job;
    bool is_resized = job->demand.kind == KIND_COMMAND && is_elastic(job) &&
                      step->core->nodes[worker->node].state != NODE_UP;
    if (is_resized && job->blames_rank) {
        acquit_rank(job, fault);
    } else if (is_resized || job->is_stopping) {
        job_requeue(step, job, fault);
    } else {
        if (job_survives(step, job, worker, fault))
            job_stop(step, job, JOB_QUEUED, job_grace(job));
        else
            job->exit_code = exit_code;
        job->blames_rank = true;
    }
}

void worker_end(struct step *step, struct core_worker *worker, char *fault, int exit_code)
{
    struct core_job *job = worker->job;
    bool had_ended = worker->has_ended;
    worker->has_ended = true;
    job_touch(step, job);
    if (!had_ended && job->demand.kind == KIND_TRAINING) {
        training_lose(step, worker, fault);
        return;
    }

    if (worker->state != WORKER_STOPPING) {
        worker->state = WORKER_STOPPING;
        worker->grace_ms = job_grace(job); /* for what it has left running */
    }
    if (fault && !had_ended && job->demand.kind != KIND_GROUP)
        count_failure(step, worker, fault, exit_code);
    else
        free(fault);
}

/* Work that is done is not done again, even if an order to start afresh has crossed the news. */
void worker_finish(struct step *step, struct core_worker *worker)
{
    struct core_job *job = worker->job;
    job->finished += !worker->has_ended;
    worker_end(step, worker, NULL, 0);
    if (job->finished == job->world_size && job->is_stopping && job->ending == JOB_QUEUED)
        job->ending = JOB_SUCCEEDED;
}

void worker_lose(struct step *step, struct core_worker *worker, char *fault, int exit_code)
{
    struct core_job *job = worker->job;
    bool lacks_files = fault && worker->owes_files;
    bool is_over = job->is_stopping ? job->ending != JOB_QUEUED : job->finished == job->world_size;
    if (lacks_files && is_over) {
        job_lose_results(
            step, job,
            string_format("%s, after it had ended but before all its files were returned; "
                          "the node keeps them in its --work folder, and returns them when it is back",
                          fault));
        free(fault);
    } else if (lacks_files && job->demand.kind == KIND_COMMAND) {
        count_failure(step, worker, fault, exit_code);
    } else {
        worker_end(step, worker, fault, exit_code);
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

void job_file_away(struct core *core, struct core_job *job)
{
    enum job_kind kind = job->demand.kind;
    bool runs = job->state == JOB_RUNNING,
         waits = job->state == JOB_QUEUED && !job->is_stopping && !job->demand.group;
    size_t staying = job_staying(job);

    /* A command that has ranks that are done is near its end, and does not start again. */
    bool can_grow = kind == KIND_COMMAND ? staying == job->world_size : job->phase != GROUP_FINISHING;
    bool is_hungry = runs && !job->is_stopping && can_grow && staying < job->target;
    core->needs_pass |= is_hungry && !job->hungry_at;
    set_listed(&core->hungry, job, offsetof(struct core_job, hungry_at), is_hungry);
    set_listed(&core->yielding, job, offsetof(struct core_job, yielding_at),
               runs && (kind == KIND_TRAINING || is_elastic(job)));

    if (waits && !job->queue)
        queue_add(core, job);
    else if (!waits && job->queue)
        queue_remove(core, job);
}

static bool is_sat_in(const struct core_job *group, const struct core_worker *seat)
{
    for (const struct core_job *actor = group->actors; actor; actor = actor->after)
        if (actor->worker_count > 0 && actor->workers[0]->seat == seat)
            return true;
    return false;
}

static void conclude(struct step *step, struct core_job *job)
{
    job->state = job->ending;
    job->is_stopping = false;
    job->phase = GROUP_BROKEN;
    job_touch(step, job);
    if (job->demand.group)
        job_touch(step, core_job(step->core, job->demand.group));
    if (!job_has_ended(job))
        return;

    if (job->demand.group)
        group_remove(step->core, job);
    emit(step, EFFECT_ENDED, NULL)->job = job->id;
}

void job_settle(struct step *step, struct core_job *job)
{
    for (size_t i = job->worker_count; i-- > 0;)
        if (job->workers[i]->state == WORKER_HELD && job->workers[i]->is_leaving &&
            !is_sat_in(job, job->workers[i]))
            release(step, job->workers[i]);

    enum job_kind kind = job->demand.kind;
    if (job->state == JOB_RUNNING && !job->is_stopping) {
        if (kind == KIND_TRAINING)
            training_settle(step, job);
        else if (kind == KIND_GROUP)
            group_seat_actors(step, job);
        else if (job->worker_count == 0)
            job_stop(step, job, JOB_SUCCEEDED, 0);
    }

    if (job->is_stopping && job->worker_count == 0 && !job->actors)
        conclude(step, job);
}
