#include "scheduler/core/core.h"

#include "base/memory.h"
#include "scheduler/core/placement.h"

#include <stdlib.h>

/* What one call of core_step works on. */
struct step {
    struct core *core;
    int64_t now;
    struct effects effects;
};

static struct effect *emit(struct step *step, enum effect_kind kind, const struct core_job *job)
{
    struct effect *effect = APPEND(step->effects.items, step->effects.count);
    effect->kind = kind;
    effect->job = job ? (uint32_t)(job - step->core->jobs) : 0;
    return effect;
}

static struct effect *emit_to(struct step *step, enum effect_kind kind, const struct core_job *job,
                              uint32_t rank)
{
    struct effect *effect = emit(step, kind, job);
    effect->worker = rank;
    effect->node = job->workers[rank].node;
    return effect;
}

static bool is_stopping(const struct core_job *job)
{
    return job->ending != JOB_QUEUED;
}

static void end_if_empty(struct step *step, struct core_job *job)
{
    if (job->living == 0 && !job_has_ended(job)) {
        job->state = job->ending;
        emit(step, EFFECT_ENDED, job);
    }
}

static void stop(struct step *step, struct core_job *job, enum job_state ending, int64_t grace_ms)
{
    job->ending = ending;
    for (uint32_t rank = 0; job->workers && rank < job->demand.workers; rank++)
        if (job->workers[rank].state != WORKER_GONE && !step->core->nodes[job->workers[rank].node].lost)
            emit_to(step, EFFECT_STOP, job, rank)->grace_ms = grace_ms;
    end_if_empty(step, job);
}

/* Takes `error`. The first cause stands, except that a broken group is only a symptom: it yields to
 * a real cause, which may well be reported later. */
static void fail(struct step *step, struct core_job *job, enum status status, char *error)
{
    bool was_stopping = is_stopping(job);
    if (job->error && (job->status != STATUS_BROKEN || status == STATUS_BROKEN)) {
        free(error);
        return;
    }

    free(job->error);
    job->error = error;
    job->status = status;
    job->ending = JOB_FAILED;
    if (!was_stopping)
        stop(step, job, JOB_FAILED, CORE_FAILURE_GRACE_MS);
}

static void cancel(struct step *step, struct core_job *job, const struct event *event)
{
    if (!is_stopping(job)) {
        job->error = string_copy(event->text);
        job->status = STATUS_INTERRUPTED;
    }
    stop(step, job, is_stopping(job) ? job->ending : JOB_CANCELLED, event->grace_ms);
}

static void call(struct step *step, struct core_job *job, uint32_t rank)
{
    job->workers[rank].state = WORKER_CALLED;
    emit_to(step, EFFECT_CALL, job, rank)->call = job->call;
}

static void advance(struct step *step, struct core_job *job)
{
    if (job->call == CALL_TRAIN) {
        stop(step, job, JOB_SUCCEEDED, CORE_SUCCESS_GRACE_MS);
        return;
    }

    job->call++;
    job->awaited = job->demand.workers;
    if (job->call == CALL_LISTEN)
        job->generation++;
    else
        emit(step, EFFECT_FORMED, job);
    for (uint32_t rank = 0; rank < job->demand.workers; rank++)
        call(step, job, rank);
}

static void take_reply(struct step *step, struct core_job *job, const struct event *event)
{
    job->workers[event->worker].state = WORKER_IDLE;
    if (event->status != STATUS_OK)
        fail(step, job, event->status, string_format("rank %u: %s", event->worker, event->text));
    else if (!is_stopping(job) && --job->awaited == 0)
        advance(step, job);
}

/* Takes `fault`, which is NULL if the worker left because it was told to. */
static void lose_worker(struct step *step, struct core_job *job, uint32_t rank, char *fault)
{
    job->workers[rank].state = WORKER_GONE;
    job->living--;
    step->core->nodes[job->workers[rank].node].free_cpus += job->demand.cpus;
    step->core->nodes[job->workers[rank].node].free_gpus |= job->workers[rank].gpus;

    if (fault || !is_stopping(job))
        fail(step, job, STATUS_FAILED,
             fault ? fault : string_format("rank %u was stopped by its node", rank));
    end_if_empty(step, job);
}

static void lose_node(struct step *step, uint32_t node, const char *how)
{
    struct core *core = step->core;
    core->nodes[node].lost = true;
    for (struct core_job *job = core->jobs + core->oldest_live; job < core->jobs + core->queue_head; job++)
        for (uint32_t rank = 0; job->state == JOB_RUNNING && rank < job->demand.workers; rank++)
            if (job->workers[rank].node == node && job->workers[rank].state != WORKER_GONE)
                lose_worker(
                    step, job, rank,
                    string_format("rank %u was lost with node %s, %s", rank, core->nodes[node].name, how));
}

static int64_t at_least(int64_t value, int64_t least)
{
    return value > least ? value : least;
}

static void check_silence(struct step *step, struct core_job *job, uint32_t rank)
{
    const struct core_worker *worker = &job->workers[rank];
    int64_t timeout = job->demand.timeout_ms;
    int64_t limit = worker->state == WORKER_SPAWNED ? at_least(timeout, CORE_STARTUP_MS) : timeout;

    if (step->now - step->core->nodes[worker->node].heard > at_least(timeout, CORE_LEAST_NODE_TIMEOUT_MS)) {
        emit(step, EFFECT_DROP_NODE, NULL)->node = worker->node;
        lose_node(step, worker->node, "which fell silent (recovery.timeout)");
    } else if (!is_stopping(job) && step->now - worker->heard > limit) {
        fail(step, job, STATUS_FAILED,
             string_format("rank %u was silent for %gs (recovery.timeout)", rank, (double)limit / 1e3));
    }
}

static void tick(struct step *step)
{
    struct core *core = step->core;
    for (struct core_job *job = core->jobs + core->oldest_live; job < core->jobs + core->queue_head; job++)
        for (uint32_t rank = 0; job->state == JOB_RUNNING && rank < job->demand.workers; rank++)
            if (job->workers[rank].state != WORKER_GONE)
                check_silence(step, job, rank);
}

static void take_actor_event(struct step *step, struct core_job *job, const struct event *event)
{
    if (job->state != JOB_RUNNING || event->worker >= job->demand.workers)
        return;
    struct core_worker *worker = &job->workers[event->worker];
    if (worker->state == WORKER_GONE)
        return;

    worker->heard = step->now;
    if (event->kind == EVENT_ACTOR_ATTACHED && worker->state == WORKER_SPAWNED && !is_stopping(job))
        call(step, job, event->worker);
    else if (event->kind == EVENT_ACTOR_REPLIED && worker->state == WORKER_CALLED)
        take_reply(step, job, event);
    else if (event->kind == EVENT_ACTOR_EXITED)
        lose_worker(step, job, event->worker,
                    *event->text ? string_format("rank %u %s", event->worker, event->text) : NULL);
}

static void take_job_event(struct step *step, const struct event *event)
{
    if (event->job >= step->core->job_count || job_has_ended(&step->core->jobs[event->job]))
        return;

    struct core_job *job = &step->core->jobs[event->job];
    if (event->kind == EVENT_JOB_CANCELLED)
        cancel(step, job, event);
    else if (event->kind == EVENT_JOB_FAULTED)
        fail(step, job, STATUS_FAILED, string_copy(event->text));
    else
        take_actor_event(step, job, event);
}

/* First come, first served: a job that does not fit holds back those behind it. */
static void place_queued(struct step *step)
{
    struct core *core = step->core;
    for (; core->queue_head < core->job_count; core->queue_head++) {
        struct core_job *job = &core->jobs[core->queue_head];
        if (job->state != JOB_QUEUED)
            continue;
        job->workers = placement_claim(core, &job->demand);
        if (!job->workers)
            return;

        job->state = JOB_RUNNING;
        job->awaited = job->living = job->demand.workers;
        for (uint32_t rank = 0; rank < job->demand.workers; rank++) {
            job->workers[rank].heard = step->now;
            emit_to(step, EFFECT_SPAWN, job, rank);
        }
    }
}

struct effects core_step(struct core *core, const struct event *event)
{
    struct step step = {.core = core, .now = event->now};
    switch (event->kind) {
    case EVENT_TICK:
        tick(&step);
        break;
    case EVENT_NODE_JOINED:
        *APPEND(core->nodes, core->node_count) = (struct core_node){
            .name = string_copy(event->text),
            .free_cpus = event->cpus,
            .free_gpus = event->gpus < 64 ? (UINT64_C(1) << event->gpus) - 1 : UINT64_MAX,
            .heard = event->now,
        };
        break;
    case EVENT_NODE_HEARD:
        core->nodes[event->node].heard = event->now;
        break;
    case EVENT_NODE_LOST:
        lose_node(&step, event->node, "whose agent went away");
        break;
    case EVENT_JOB_SUBMITTED:
        APPEND(core->jobs, core->job_count)->demand = event->demand;
        break;
    default:
        take_job_event(&step, event);
    }

    place_queued(&step);
    while (core->oldest_live < core->queue_head && job_has_ended(&core->jobs[core->oldest_live]))
        core->oldest_live++;
    return step.effects;
}

void core_free(struct core *core)
{
    for (size_t i = 0; i < core->node_count; i++)
        free(core->nodes[i].name);
    for (size_t i = 0; i < core->job_count; i++) {
        free(core->jobs[i].workers);
        free(core->jobs[i].error);
    }
    free(core->nodes);
    free(core->jobs);
    *core = (struct core){0};
}

const char *job_state_name(enum job_state state)
{
    static const char *const names[] = {"queued", "running", "succeeded", "failed", "cancelled"};
    return names[state];
}
