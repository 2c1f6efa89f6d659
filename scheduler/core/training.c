/* The generations of a training job. Whenever the workers that are ready differ from those that train, the
 * group is paused, or if it is broken aborted, and a new one listens and trains. The workers find out among
 * themselves what state they still have. */
#include "base/memory.h"
#include "scheduler/core/step.h"

#include <stdlib.h>

struct census {
    uint32_t ready, pending; /* of those that stay */
    uint32_t leavers, veterans;
    bool differs; /* from the latest generation */
};

static void summon(struct step *step, const struct core_job *job)
{
    for (size_t i = 0; i < job->worker_count; i++)
        if (job->workers[i]->has_served)
            emit(step, EFFECT_SUMMON, job->workers[i]);
}

static void drop_suspicion(struct core_job *job)
{
    free(job->suspicion);
    job->suspicion = NULL;
}

void training_break(struct step *step, struct core_job *job)
{
    drop_suspicion(job);
    if (job->phase != GROUP_FINISHING)
        job->phase = GROUP_BROKEN;
    if (job->aborted < job->generation) {
        job->aborted = job->generation;
        summon(step, job);
    }
    job_touch(step, job);
}

static void call(struct step *step, const struct core_worker *worker, enum call which)
{
    emit(step, EFFECT_CALL, worker)->call = which;
}

/* Its line may have been down when it was told. It ignores a call that it has had. */
void training_remind(struct step *step, const struct core_worker *worker)
{
    if (worker->has_served)
        emit(step, EFFECT_SUMMON, worker);
    if (worker->owes_listen && worker->job->phase == GROUP_LISTENING)
        call(step, worker, CALL_LISTEN);
    if (worker->owes_train && worker->job->phase == GROUP_FORMING)
        call(step, worker, CALL_TRAIN);
}

static bool precedes(const struct core *core, const struct core_worker *a, const struct core_worker *b)
{
    uint32_t left = core->nodes[a->node].mark, right = core->nodes[b->node].mark;
    if (a->is_leaving != b->is_leaving)
        return b->is_leaving;
    if (left != right || a->node != b->node)
        return left != right ? left > right : a->node < b->node;
    return a->rank != b->rank ? a->rank < b->rank : a->id < b->id;
}

/* Those of one node are adjacent, leavers come last, and otherwise the old order is kept. */
static void give_ranks(struct core *core, struct core_job *job)
{
    uint32_t *ranks = memory_new(job->worker_count, sizeof *ranks);
    for (size_t i = 0; i < job->worker_count; i++) {
        uint32_t *mark = &core->nodes[job->workers[i]->node].mark,
                 earliness = UINT32_MAX - job->workers[i]->rank;
        *mark = job->workers[i]->is_member && earliness > *mark ? earliness : *mark;
    }
    for (size_t i = 0; i < job->worker_count; i++)
        for (size_t j = 0; j < job->worker_count; j++)
            ranks[i] += job->workers[j]->is_member && precedes(core, job->workers[j], job->workers[i]);

    for (size_t i = 0; i < job->worker_count; i++) {
        core->nodes[job->workers[i]->node].mark = 0;
        if (job->workers[i]->is_member)
            job->workers[i]->rank = ranks[i];
    }
    free(ranks);
}

static void begin_generation(struct step *step, struct core_job *job, const struct census *census)
{
    if (job->phase == GROUP_TRAINING) {
        job->paused = job->generation;
        summon(step, job);
    }
    job->generation++;
    job->phase = GROUP_LISTENING;
    job->world_size = census->ready;
    job->leavers = census->leavers;
    job_touch(step, job);

    for (size_t i = 0; i < job->worker_count; i++) {
        struct core_worker *worker = job->workers[i];
        worker->is_member = worker->owes_listen = worker->state == WORKER_READY;
        worker->has_served |= worker->is_member;
    }
    give_ranks(step->core, job);
    for (size_t i = 0; i < job->worker_count; i++)
        if (job->workers[i]->is_member)
            call(step, job->workers[i], CALL_LISTEN);
}

static struct census take_census(struct step *step, struct core_job *job)
{
    struct census census = {.differs = job->phase != GROUP_TRAINING};
    for (size_t i = 0; i < job->worker_count; i++) {
        struct core_worker *worker = job->workers[i];
        if (worker->is_leaving && !worker->has_served)
            worker_stop(step, worker, CORE_FAILURE_GRACE_MS);
        if (worker->state == WORKER_STOPPING)
            continue;

        bool is_ready = worker->state == WORKER_READY;
        census.ready += is_ready && !worker->is_leaving;
        census.pending += !is_ready;
        census.leavers += worker->is_leaving;
        census.veterans += worker->has_served;
        census.differs |= worker->is_leaving || (is_ready && !worker->is_member);
    }
    return census;
}

static bool anyone_owes(const struct core_job *job, enum call which)
{
    for (size_t i = 0; i < job->worker_count; i++) {
        const struct core_worker *worker = job->workers[i];
        if (worker->state == WORKER_READY &&
            (which == CALL_LISTEN ? worker->owes_listen : worker->owes_train))
            return true;
    }
    return false;
}

/* A group that broke as a node's connection closed need not wait to see whether that comes back. */
static void evict_the_disconnected(struct step *step, struct core_job *job)
{
    for (size_t i = 0; job->suspicion && i < job->worker_count; i++) {
        struct core_worker *worker = job->workers[i];
        const struct core_node *node = &step->core->nodes[worker->node];
        if (worker->is_member && node->state == NODE_DISCONNECTED)
            training_lose(step, worker,
                          string_format("rank %u was lost with node %s, whose agent went away", worker->rank,
                                        node->name));
    }
}

void training_settle(struct step *step, struct core_job *job)
{
    evict_the_disconnected(step, job);
    struct census census = take_census(step, job);
    if (job->phase == GROUP_FINISHING && !anyone_owes(job, CALL_TRAIN))
        job_stop(step, job, JOB_SUCCEEDED, CORE_SUCCESS_GRACE_MS);
    if (job->is_stopping || job->suspicion || !census.differs ||
        (job->phase != GROUP_BROKEN && job->phase != GROUP_TRAINING))
        return;

    /* Only survivors of a failure cannot afford to wait for the rest of the newcomers. */
    bool is_urgent = job->phase == GROUP_BROKEN && census.veterans > 0;
    if (census.ready >= job->demand.least && (is_urgent || census.pending == 0))
        begin_generation(step, job, &census);
    else if (census.ready + census.pending < job->demand.least &&
             (census.veterans == 0 || job->phase == GROUP_TRAINING))
        job_requeue(step, job, string_copy(job->cause ? job->cause : "too few workers are left"));
}

/* It is killed, in case it still lives: it may only have fallen silent. */
void training_lose(struct step *step, struct core_worker *worker, char *fault)
{
    struct core_job *job = worker->job;
    bool was_needed = worker->is_member && (fault || worker->state != WORKER_STOPPING);
    bool counts = !job->is_stopping && worker->state != WORKER_STOPPING && job->phase != GROUP_FINISHING;
    worker->is_member = false;
    worker_stop(step, worker, 0);

    if (was_needed)
        training_break(step, job);
    if (was_needed && job->phase == GROUP_FINISHING && !job->is_stopping)
        job_stop(step, job, JOB_SUCCEEDED, CORE_SUCCESS_GRACE_MS);
    if (counts)
        job_survives(step, job, worker,
                     fault ? fault : string_format("rank %u was stopped by its node", worker->rank));
    else
        free(fault);
}

static void suspect(struct step *step, struct core_worker *worker, const char *how)
{
    struct core_job *job = worker->job;
    training_break(step, job);
    job->suspicion = string_format("rank %u: %s", worker->rank, how);
    job->suspected_at = step->now;
}

static void train(struct step *step, struct core_job *job)
{
    job->phase = GROUP_FORMING;
    job->trained = job->generation;
    for (size_t i = 0; i < job->worker_count; i++) {
        job->workers[i]->owes_train = job->workers[i]->is_member;
        if (job->workers[i]->is_member)
            call(step, job->workers[i], CALL_TRAIN);
    }
}

void training_take_reply(struct step *step, struct core_worker *worker, const struct event *event)
{
    struct core_job *job = worker->job;
    bool is_current = event->generation == job->generation && job->aborted < job->generation;
    if (event->call == CALL_LISTEN && event->generation == job->generation)
        worker->owes_listen = false;
    if (event->call == CALL_TRAIN && event->generation == job->trained)
        worker->owes_train = false;

    if (event->status == STATUS_OK && event->call == CALL_TRAIN) {
        job->phase = GROUP_FINISHING; /* and every worker has come through the last stage */
        drop_suspicion(job);
        job_touch(step, job);
    } else if (event->status == STATUS_OK) {
        if (is_current && job->phase == GROUP_LISTENING && !anyone_owes(job, CALL_LISTEN))
            train(step, job);
    } else if (job->phase == GROUP_FINISHING) {
        job_touch(step, job);
    } else if (is_current && worker->rank < job->world_size) {
        suspect(step, worker, event->text);
    }
}

void training_formed(struct step *step, struct core_job *job, uint64_t generation)
{
    job->has_formed = true;
    job_touch(step, job);
    if (generation != job->generation || job->phase != GROUP_FORMING)
        return;

    job->phase = GROUP_TRAINING;
    job_set_cause(job, NULL);
    for (size_t i = 0; i < job->worker_count; i++) {
        struct core_worker *worker = job->workers[i];
        if (worker->is_member && worker->rank >= job->world_size) {
            worker->is_member = false;
            worker_stop(step, worker, CORE_SUCCESS_GRACE_MS);
        }
    }
}

/* Once all have been heard since the group broke, nobody died, and the fault lies between them. */
static void settle_suspicion(struct step *step, struct core_job *job)
{
    for (size_t i = 0; i < job->worker_count; i++)
        if (job->workers[i]->is_member && job->workers[i]->heard <= job->suspected_at)
            return;

    char *cause = job->suspicion;
    job->suspicion = NULL;
    job_touch(step, job);
    if (job->has_formed)
        job_survives(step, job, NULL, cause);
    else
        job_fail(step, job, STATUS_FAILED, cause);
}

/* A job that stops has as long for its last checkpoint as that takes, while any of its workers gets on. */
static void watch_last_checkpoint(struct step *step, struct core_job *job)
{
    int64_t limit = job->demand.stop_timeout_ms;
    if (job->ending == JOB_QUEUED && limit < CORE_REQUEUE_STALL_MS)
        limit = CORE_REQUEUE_STALL_MS;
    for (size_t i = 0; i < job->worker_count; i++) {
        struct core_worker *worker = job->workers[i];
        bool is_overdue =
            step->now - job->progressed_at > limit || step->now - worker->heard > job->demand.timeout_ms;
        if (worker->grace_ms == CORE_UNTIL_STALLED && is_overdue)
            worker_stop(step, worker, 0);
    }
}

void training_tick(struct step *step, struct core_job *job)
{
    if (job->is_stopping)
        watch_last_checkpoint(step, job);
    for (size_t i = 0; !job->is_stopping && i < job->worker_count; i++) {
        struct core_worker *worker = job->workers[i];
        int64_t limit = job->demand.timeout_ms;
        if (worker->state == WORKER_STARTED && limit < CORE_STARTUP_MS)
            limit = CORE_STARTUP_MS;
        if ((worker->state == WORKER_STARTED || worker->state == WORKER_READY) &&
            step->now - worker->heard > limit)
            training_lose(step, worker,
                          string_format("rank %u was silent for %gs (recovery.timeout)", worker->rank,
                                        (double)limit / 1e3));
    }

    if (job->suspicion && step->now - job->suspected_at > CORE_SUSPICION_MS)
        settle_suspicion(step, job);
}
