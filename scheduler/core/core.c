/* Takes each event to the part that it concerns, then reconciles jobs and places workers until nothing
 * changes. */
#include "base/memory.h"
#include "scheduler/core/capacity.h"
#include "scheduler/core/step.h"

#include <stdlib.h>
#include <string.h>

struct effect *emit(struct step *step, enum effect_kind kind, const struct core_worker *worker)
{
    struct effect *effect = APPEND(step->effects.items, step->effects.count);
    *effect = worker ? (struct effect){kind, worker->node, worker->job->id, worker->id, .rank = worker->rank}
                     : (struct effect){.kind = kind};
    return effect;
}

void effects_free(struct effects *effects)
{
    for (size_t i = 0; i < effects->count; i++)
        free(effects->items[i].text);
    free(effects->items);
}

void job_touch(struct step *step, struct core_job *job)
{
    if (!job->is_unreconciled)
        *APPEND(step->unreconciled.items, step->unreconciled.count) = job;
    if (!job->is_changed)
        *APPEND(step->changed.items, step->changed.count) = job;
    job->is_unreconciled = job->is_changed = true;
}

struct core_job *core_job(const struct core *core, uint32_t id)
{
    return id >= core->first_job && id - core->first_job < core->job_count ? core->jobs[id - core->first_job]
                                                                           : NULL;
}

struct core_worker *core_worker(const struct core_job *job, uint32_t id)
{
    for (size_t i = 0; job && i < job->worker_count; i++)
        if (job->workers[i]->id == id)
            return job->workers[i];
    return NULL;
}

struct suspect *core_suspect(const struct core_job *job, uint32_t node)
{
    for (size_t i = 0; i < job->suspect_count; i++)
        if (job->suspects[i].node == node)
            return &job->suspects[i];
    return NULL;
}

static void tick(struct step *step)
{
    struct core *core = step->core;
    nodes_tick(step);
    for (size_t i = 0; i < core->preemptible.count; i++)
        if (core->preemptible.items[i]->demand.kind == KIND_TRAINING)
            training_tick(step, core->preemptible.items[i]);
    avoidance_tick(step);
    reservations_tick(step);
    preempt(step);
}

/* Jobs */

struct core_job *core_restore_job(struct core *core, uint32_t id, const struct demand *demand)
{
    if (core->job_count == 0)
        core->first_job = id;
    for (; core->first_job > id; core->first_job--) { /* a job with a later id was admitted sooner */
        *APPEND(core->jobs, core->job_count) = NULL;
        memmove(core->jobs + 1, core->jobs, (core->job_count - 1) * sizeof *core->jobs);
        core->jobs[0] = NULL;
    }
    while (core->first_job + core->job_count <= id)
        *APPEND(core->jobs, core->job_count) = NULL;

    struct core_job *job = core->jobs[id - core->first_job] = memory_new(1, sizeof *job);
    *job = (struct core_job){.id = id, .demand = *demand, .target = demand->max_workers};
    job->shape = shape_acquire(core, job);
    job->demand.labels = job->shape->labels;
    core_owner(core, demand->owner);
    array_join(core, job);
    if (demand->group)
        group_add(core, job);
    return job;
}

static void submit(struct step *step, const struct event *event)
{
    for (uint32_t id = event->job; id <= event->job + event->number; id++) {
        struct core_job *job = core_restore_job(step->core, id, &event->demand);
        job->generation = job->aborted = job->trained =
            event->generation; /* the last of an earlier start, or 0 */
        job_touch(step, job);
    }
    if (event->demand.group)
        job_touch(step, core_job(step->core, event->demand.group));
}

static void release_held(struct step *step, const struct event *event)
{
    for (uint32_t id = event->job; id <= event->job + event->number; id++) {
        struct core_job *job = core_job(step->core, id);
        if (!job || job_has_ended(job))
            continue;

        job->demand.is_held = false;
        job_touch(step, job);
        if (job->demand.group)
            job_touch(step, core_job(step->core, job->demand.group));
        if (event->text)
            job_fail(step, job, STATUS_FAILED, string_copy(event->text));
    }
}

static void cancel(struct step *step, struct core_job *job, const struct event *event)
{
    int64_t grace_ms = event->number >= 0 ? event->number : job_grace(job);
    if (grace_ms != CORE_UNTIL_STALLED || !cancellation_defer(step, job, event->text))
        job_cancel(step, job, string_copy(event->text), grace_ms);
}

static void scale(struct step *step, struct core_job *job, uint32_t target)
{
    job->target = target;
    job_touch(step, job);
    if (job->state == JOB_RUNNING && job_count_staying(job) < target)
        job_set_cause(job, string_format("scaled to %u", target));
    for (size_t i = job->worker_count; i-- > 0 && job_count_staying(job) > target;)
        worker_drain(step, job->workers[i], string_format("scaled to %u", target));
}

/* Nothing that is stored changes, so a worker may do this between any two tasks. */
static void change_cpus(struct step *step, struct core_job *job, const struct event *event)
{
    struct core_worker *worker = job->worker_count > 0 ? job->workers[0] : NULL;
    bool holds = event->kind == EVENT_CPUS_WANTED;
    if (!worker || worker->has_released_cpus != holds ||
        (holds && !event->number && !queue_lets_take_cpus(step->core, worker)))
        return;

    capacity_hold_cpus(step->core, worker, holds);
    if (worker->seat)
        group_seat_actors(step, worker->seat->job);
}

static void take_reply(struct step *step, struct core_worker *worker, const struct event *event)
{
    struct core_job *job = worker->job;
    bool is_failure =
        event->status != STATUS_OK && event->status != STATUS_BROKEN && event->status != STATUS_INTERRUPTED;
    bool will_prepare_again = event->call == CALL_PREPARE && job->ending == JOB_QUEUED;
    bool may_fail_job = worker->state != WORKER_STOPPING || (job->is_stopping && !will_prepare_again);
    if (event->status == STATUS_REJOIN) {
        /* A program cannot unwind to where it joined, so a new process takes its place. */
        training_evict(step, worker, CORE_SUCCESS_GRACE_MS);
    } else if (is_failure && may_fail_job) {
        worker_fail(step, worker, event->status, event->call, event->text);
    } else if (event->call == CALL_PREPARE && worker->state == WORKER_STARTED && event->status == STATUS_OK) {
        worker->state = WORKER_READY;
        if (step->now - worker->placed_at > job->startup_ms)
            job->startup_ms = step->now - worker->placed_at;
        job_touch(step, job);
    } else if (event->call != CALL_PREPARE && worker->state == WORKER_READY) {
        training_take_reply(step, worker, event);
    }
}

static void start_worker(struct step *step, struct core_worker *worker)
{
    struct core_job *job = worker->job;
    worker->state = WORKER_STARTED;
    worker->progressed_at = worker->moved_at = worker->active_at = step->now;
    if (!job_runs_command(job))
        return;

    job_touch(step, job);
    for (size_t i = 0; i < job->worker_count; i++)
        if (job->workers[i]->state == WORKER_RESERVED)
            worker_spawn(step, job->workers[i]);
}

static char *describe_exit(const struct core_worker *worker, const char *failure)
{
    if (worker->job->demand.kind == KIND_ACTOR && !worker->has_ended)
        return string_format("its process %s", *failure ? failure : "ended");
    return *failure ? string_format("rank %u %s", worker->rank, failure) : NULL;
}

static void take_worker_event(struct step *step, struct core_worker *worker, const struct event *event)
{
    worker->heard = step->now;
    worker->owes_files |= event->owes_files;
    worker->owes_checkpoint |= event->owes_checkpoint;
    worker->has_error |= event->has_error;

    /* The scheduler's slow disk is not the job's stall, and a queued report may say why its group broke. */
    if (event->has_queued_reports)
        worker->job->progressed_at = worker->job->broken_at = step->now;

    if (worker->state == WORKER_SPAWNED && event->kind <= EVENT_WORKER_CONNECTED)
        start_worker(step, worker);

    bool is_program = worker->job->demand.has_programs;
    if (event->kind == EVENT_WORKER_ATTACHED)
        programs_take_attach(step, worker, event);
    else if (event->kind == EVENT_WORKER_CONNECTED && worker->state == WORKER_STARTED)
        emit(step, EFFECT_CALL, worker)->call = CALL_PREPARE;
    else if (event->kind == EVENT_WORKER_CONNECTED)
        training_resend(step, worker);
    else if (event->kind == EVENT_WORKER_REPLIED)
        take_reply(step, worker, event);
    else if (event->kind == EVENT_WORKER_HEARD)
        stalls_note_heartbeat(step, worker, event);
    else if (event->kind == EVENT_WORKER_ENDED && is_program)
        programs_take_end(step, worker, event, describe_exit(worker, event->text));
    else if (event->kind == EVENT_WORKER_ENDED)
        worker_end(step, worker, describe_exit(worker, event->text), (int)event->number);
    else if (event->kind == EVENT_WORKER_FINISHED)
        (is_program ? programs_take_finish : worker_finish)(step, worker);
    else if (event->kind == EVENT_WORKER_EXITED)
        worker_lose(step, worker, describe_exit(worker, event->text), (int)event->number);
}

static void take_job_event(struct step *step, const struct event *event)
{
    struct core_job *job = core_job(step->core, event->job);
    if (!job)
        return;

    /* What a job had sent may be written after its end. */
    bool is_about_writes =
        event->kind == EVENT_JOB_STEPPED || (event->kind == EVENT_JOB_WRITE_FAILED && job->error);
    if (job_has_ended(job) && !is_about_writes)
        return;

    struct core_worker *worker = event->kind >= EVENT_WORKER_STARTED ? core_worker(job, event->worker) : NULL;
    if (worker)
        take_worker_event(step, worker, event);
    else if (event->kind == EVENT_JOB_CANCELLED)
        cancel(step, job, event);
    else if (event->kind == EVENT_JOB_WRITE_FAILED)
        job_fail_write(step, job, string_copy(event->text));
    else if (event->kind == EVENT_JOB_REFUSED)
        job_fail(step, job, STATUS_INVALID, string_copy(event->text));
    else if (event->kind == EVENT_JOB_SCALED && !job->repeats_end)
        scale(step, job, (uint32_t)event->number);
    else if (event->kind == EVENT_JOB_FORMED)
        training_formed(step, job, event->generation);
    else if (event->kind == EVENT_JOB_STEPPED)
        job->step = event->number;
    else if (event->kind == EVENT_CPUS_RELEASED || event->kind == EVENT_CPUS_WANTED)
        change_cpus(step, job, event);
}

/* Workers are placed before a job is reconciled, so that it knows whether more workers are coming. */
static void reconcile(struct step *step)
{
    struct core *core = step->core;
    for (size_t next = 0, listed = 0; next < step->unreconciled.count || core->needs_pass;) {
        for (; listed < step->unreconciled.count; listed++)
            job_update_lists(core, step->unreconciled.items[listed]);
        if (core->needs_pass) {
            queue_pass(step);
        } else {
            struct core_job *job = step->unreconciled.items[next++];
            job->is_unreconciled = false;
            job_reconcile(step, job);
            job_update_lists(core, job);
        }
    }

    for (size_t i = 0; i < step->changed.count; i++) {
        step->changed.items[i]->is_changed = false;
        emit(step, EFFECT_CHANGED, NULL)->job = step->changed.items[i]->id;
    }
    free(step->unreconciled.items);
    free(step->changed.items);
}

struct effects core_step(struct core *core, const struct event *event)
{
    struct step step = {.core = core, .now = event->now};
    fair_share_account(core, event->now);
    if (event->kind == EVENT_TICK) {
        tick(&step);
    } else if (event->kind == EVENT_OWNER_LIMITED) {
        core_owner(core, event->owner)->limits = event->limits;
        fair_share_update(core, &core->owners[event->owner]);
        core->needs_pass = true;
    } else if (event->kind == EVENT_NODE_JOINED) {
        node_take_join(&step, event);
    } else if (event->kind < EVENT_JOB_SUBMITTED) {
        node_take_event(&step, event);
    } else if (event->kind == EVENT_JOB_SUBMITTED) {
        submit(&step, event);
    } else if (event->kind == EVENT_JOB_RELEASED) {
        release_held(&step, event);
    } else {
        take_job_event(&step, event);
    }

    for (size_t i = 0; i < core->restored.count; i++)
        job_touch(&step, core->restored.items[i]);
    core->restored.count = 0;
    reconcile(&step);
    return step.effects;
}

struct core_worker *core_restore_worker(struct core *core, struct core_job *job, uint32_t node, uint64_t gpus,
                                        struct core_worker *seat)
{
    return capacity_take(core, job, node, gpus, seat);
}

/* A generation that had not formed is given up. */
void core_resume_job(struct core *core, struct core_job *job)
{
    if (job->phase != GROUP_TRAINING && job->phase != GROUP_FINISHING) {
        job->phase = GROUP_BROKEN;
        job->aborted = job->generation;
    }
    if (job->demand.has_programs)
        programs_resume(job);
    job_update_lists(core, job);
    if (job->state == JOB_RUNNING)
        array_count_running(core, job, 1);
    if (job->state == JOB_RUNNING || job->is_stopping)
        *APPEND(core->restored.items, core->restored.count) = job;
}

void core_forget(struct core *core, uint32_t id)
{
    struct core_job *job = core_job(core, id);
    core->jobs[id - core->first_job] = NULL;
    shape_release(core, job->shape);
    array_leave(core, job);
    for (size_t i = 0; i < job->worker_count; i++)
        worker_free(job->workers[i]);
    for (size_t i = 0; i < job->suspect_count; i++) {
        free(job->suspects[i].record.cause);
        free(job->suspects[i].error);
    }
    free(job->suspects);
    free(job->cancellation);
    free(job->workers);
    free(job->former_nodes);
    free(job->error);
    free(job->cause);
    free(job->break_reason);
    free(job);
}

void core_free(struct core *core)
{
    for (size_t i = 0; i < core->job_count; i++) {
        if (core->jobs[i] && core->jobs[i]->queue)
            queue_remove(core, core->jobs[i]);
        if (core->jobs[i])
            core_forget(core, core->jobs[i]->id);
    }
    while (core->shape_count > 0)
        shape_release(core, core->shapes[0]);
    for (size_t i = 0; i < core->node_count; i++) {
        free(core->nodes[i].name);
        free(core->nodes[i].labels);
        free(core->nodes[i].record.cause);
    }

    void *arrays[] = {core->nodes,
                      core->jobs,
                      core->owners,
                      core->arrays,
                      core->shapes,
                      core->queues,
                      core->below_target.items,
                      core->preemptible.items,
                      core->suspicious.items,
                      core->restored.items};
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
    *core = (struct core){0};
}

const char *job_state_name(enum job_state state)
{
    static const char *const names[] = {"queued", "running", "succeeded", "failed", "cancelled"};
    return names[state];
}
