/* The generations of a training job. Whenever the workers that are ready differ from those that train, the
 * group is paused, or if it is broken aborted, and a new one listens and trains. The workers find out among
 * themselves what state they still have. */
#include "base/memory.h"
#include "scheduler/core/capacity.h"
#include "scheduler/core/step.h"

#include <stdlib.h>

struct worker_counts {
    uint32_t ready, pending, late; /* of those that stay; the late are pending too */
    uint32_t leavers, survivors;
    bool awaits_checkpoint; /* which a rollback must not miss */
    bool differs;           /* the members would, from the latest generation */
};

static void request_stop(struct step *step, const struct core_job *job)
{
    for (size_t i = 0; i < job->worker_count; i++)
        if (job->workers[i]->may_hold_state)
            emit(step, EFFECT_STOP_REQUEST, job->workers[i]);
}

static void forget_break_reason(struct core_job *job)
{
    free(job->break_reason);
    job->break_reason = NULL;
}

void training_abort(struct step *step, struct core_job *job)
{
    forget_break_reason(job);
    if (job->phase != GROUP_FINISHING)
        job->phase = GROUP_BROKEN;
    if (job->aborted < job->generation) {
        job->aborted = job->generation;
        request_stop(step, job);
    }
    job_touch(step, job);
}

static void call(struct step *step, const struct core_worker *worker, enum call which)
{
    emit(step, EFFECT_CALL, worker)->call = which;
}

/* Its stream may have been down when it was called. It ignores a call that it has had. */
void training_resend(struct step *step, const struct core_worker *worker)
{
    if (worker->may_hold_state)
        emit(step, EFFECT_STOP_REQUEST, worker);
    if (worker->state == WORKER_STOPPING && worker_takes_stop_order(worker))
        emit(step, EFFECT_STOP, worker)->number = worker->grace_ms;
    if (worker->is_listen_pending && worker->job->phase == GROUP_LISTENING)
        call(step, worker, CALL_LISTEN);
    if (worker->is_train_pending && worker->job->phase == GROUP_FORMING)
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
static void assign_ranks(struct core *core, struct core_job *job)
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

static void begin_generation(struct step *step, struct core_job *job, const struct worker_counts *counts)
{
    if (job->phase == GROUP_TRAINING) {
        job->paused = job->generation;
        request_stop(step, job);
    }
    job->generation++;
    job->phase = GROUP_LISTENING;
    job->world_size = counts->ready;
    job->leavers = counts->leavers;
    job_touch(step, job);

    for (size_t i = 0; i < job->worker_count; i++) {
        struct core_worker *worker = job->workers[i];
        worker->is_member = worker->is_listen_pending = worker->state == WORKER_READY;
        worker->may_hold_state |= worker->is_member;
        partition_note(worker, NULL, 0);
    }
    assign_ranks(step->core, job);
    for (size_t i = 0; i < job->worker_count; i++)
        if (job->workers[i]->is_member)
            call(step, job->workers[i], CALL_LISTEN);
}

static struct worker_counts count_workers(struct step *step, struct core_job *job)
{
    struct worker_counts counts = {.differs = job->phase != GROUP_TRAINING};
    for (size_t i = 0; i < job->worker_count; i++) {
        struct core_worker *worker = job->workers[i];
        if (worker->is_leaving && !worker->may_hold_state)
            worker_stop(step, worker, CORE_FAILURE_GRACE_MS);
        counts.awaits_checkpoint |= worker->owes_checkpoint;
        if (worker->state == WORKER_STOPPING)
            continue;

        bool is_ready = worker->state == WORKER_READY;
        counts.ready += is_ready && !worker->is_leaving;
        counts.pending += !is_ready;
        counts.late += !is_ready && worker->is_late;
        counts.leavers += worker->is_leaving;
        counts.survivors += worker->may_hold_state;
        counts.differs |= worker->is_leaving || (is_ready && !worker->is_member);
    }
    return counts;
}

static bool is_any_pending(const struct core_job *job, enum call which)
{
    for (size_t i = 0; i < job->worker_count; i++) {
        const struct core_worker *worker = job->workers[i];
        if (worker->state == WORKER_READY &&
            (which == CALL_LISTEN ? worker->is_listen_pending : worker->is_train_pending))
            return true;
    }
    return false;
}

/* A group that broke as a node's connection closed need not wait to see whether that comes back. */
static void evict_the_disconnected(struct step *step, struct core_job *job)
{
    bool has_broken = job->break_reason != NULL; /* which the first eviction clears */
    for (size_t i = 0; has_broken && i < job->worker_count; i++) {
        struct core_worker *worker = job->workers[i];
        const struct core_node *node = &step->core->nodes[worker->node];
        if (worker->is_member && node->state == NODE_DISCONNECTED)
            training_lose(step, worker,
                          string_format("rank %u was lost with node %s, whose agent went away", worker->rank,
                                        node->name));
    }
}

/* All its workers must be on one node, so the survivors would wait there in vain. */
static bool is_tied_to_avoided_node(const struct core_job *job)
{
    for (size_t i = 0; job->demand.strategy == STRATEGY_STRICT_PACK && i < job->worker_count; i++)
        if (worker_stays(job->workers[i]) && job->shape->nodes[job->workers[i]->node].is_avoided)
            return true;
    return false;
}

void training_reconcile(struct step *step, struct core_job *job)
{
    if (job->phase == GROUP_FINISHING && job->demand.has_programs) {
        programs_reconcile_end(step, job);
        return;
    }

    evict_the_disconnected(step, job);
    struct worker_counts counts = count_workers(step, job);
    if (job->phase == GROUP_FINISHING && !is_any_pending(job, CALL_TRAIN))
        blame_finish(step, job, CORE_SUCCESS_GRACE_MS);
    if (job->is_stopping || job->break_reason || !counts.differs || counts.awaits_checkpoint ||
        (job->phase != GROUP_BROKEN && job->phase != GROUP_TRAINING))
        return;

    /* Only survivors of a failure cannot afford to wait for the rest of the newcomers. */
    bool is_urgent = job->phase == GROUP_BROKEN && counts.survivors > 0;
    if (counts.ready >= job->demand.min_workers && (is_urgent || counts.pending == counts.late))
        begin_generation(step, job, &counts);
    else if (counts.ready + counts.pending < job->demand.min_workers &&
             (counts.survivors == 0 || job->phase == GROUP_TRAINING || is_tied_to_avoided_node(job)))
        job_requeue(step, job, string_copy(job->cause ? job->cause : "too few workers are left"));
}

void training_evict(struct step *step, struct core_worker *worker, int64_t grace_ms)
{
    if (worker->is_member)
        training_abort(step, worker->job);
    worker->is_member = false;
    worker_stop(step, worker, grace_ms);
}

/* It is killed, in case it still lives: it may only have fallen silent. */
void training_lose(struct step *step, struct core_worker *worker, char *failure)
{
    struct core_job *job = worker->job;
    bool was_needed = worker->is_member && (failure || worker->state != WORKER_STOPPING);
    bool counts = !job->is_stopping && worker->state != WORKER_STOPPING && job->phase != GROUP_FINISHING;
    if (counts && failure)
        worker_note_failure(step, worker, failure);
    bool is_excused = counts && worker->has_error && blame_error(step, worker, failure, ERROR_ORDINARY);
    worker->is_member = false;
    worker_stop(step, worker, 0);

    if (was_needed)
        training_abort(step, job);
    if (was_needed && job->phase == GROUP_FINISHING && !job->is_stopping && !job->demand.has_programs)
        blame_finish(step, job, CORE_SUCCESS_GRACE_MS);
    if (is_excused)
        job_excuse_failure(job, cause_with_node(step->core, worker, failure));
    else if (counts)
        blame_crash(step, worker,
                    failure ? failure : string_format("rank %u was stopped by its node", worker->rank));
    else
        free(failure);
}

void training_break(struct step *step, struct core_job *job, char *how)
{
    training_abort(step, job);
    job->break_reason = how;
    job->broken_at = step->now;
}

static void train(struct step *step, struct core_job *job)
{
    job->phase = GROUP_FORMING;
    job->trained = job->generation;
    if (job->demand.has_programs)
        programs_rank_nodes(job);
    for (size_t i = 0; i < job->worker_count; i++) {
        job->workers[i]->is_train_pending = job->workers[i]->is_member;
        if (job->workers[i]->is_member)
            call(step, job->workers[i], CALL_TRAIN);
    }
}

/* A worker that pauses replies STATUS_INTERRUPTED. If one fails instead, the others may never get to the
 * pause. */
static void abort_paused_generation(struct step *step, struct core_job *job)
{
    job->aborted = job->paused;
    request_stop(step, job);
    job_touch(step, job);
}

void training_take_reply(struct step *step, struct core_worker *worker, const struct event *event)
{
    struct core_job *job = worker->job;
    bool is_current = event->generation == job->generation && job->aborted < job->generation;
    if (event->call == CALL_LISTEN && event->generation == job->generation)
        worker->is_listen_pending = false;
    if (event->call == CALL_TRAIN ? event->generation == job->trained : event->generation > job->trained)
        worker->is_train_pending = false;
    if (event->generation == job->generation)
        partition_note(worker, event->unreachable, event->unreachable_count);

    if (event->status == STATUS_OK && event->call == CALL_TRAIN) {
        if (job->demand.has_programs)
            programs_note_done(worker, event->is_main);
        avoidance_note_success(&step->core->nodes[worker->node]);
        job->phase = GROUP_FINISHING; /* and every worker has come through the last stage */
        forget_break_reason(job);
        job_touch(step, job);
    } else if (job->phase == GROUP_FINISHING) {
        job_touch(step, job);
    } else if (event->status == STATUS_OK) {
        if (is_current && job->phase == GROUP_LISTENING && !is_any_pending(job, CALL_LISTEN))
            train(step, job);
    } else if (is_current && worker->rank < job->world_size) {
        training_break(step, job, string_format("rank %u: %s", worker->rank, event->text));
    } else if (event->status == STATUS_BROKEN && event->generation == job->paused &&
               job->aborted < job->paused) {
        abort_paused_generation(step, job);
    }
}

void training_note_entered(struct core_job *job)
{
    for (size_t i = 0; i < job->worker_count; i++) {
        struct core_worker *worker = job->workers[i];
        if (worker->is_train_pending && !worker->has_entered)
            worker->entered_step = job->step;
        worker->has_entered |= worker->is_train_pending;
        worker->has_lost_peers = false;
    }
}

void training_formed(struct step *step, struct core_job *job, uint64_t generation)
{
    job->has_formed = true;
    job_touch(step, job);
    if (generation == job->trained)
        training_note_entered(job);
    if (generation != job->generation || job->phase != GROUP_FORMING)
        return;

    job->phase = GROUP_TRAINING;
    job_set_cause(job, NULL);
    stragglers_reset(step, job);
    for (size_t i = 0; i < job->worker_count; i++) {
        struct core_worker *worker = job->workers[i];
        if (worker->is_member && worker->rank >= job->world_size) {
            worker->is_member = false;
            worker_stop(step, worker, CORE_SUCCESS_GRACE_MS);
        }
    }
}

/* Once all have been heard since the group broke, nobody died, and the failure lies in the network. */
static void count_unexplained_break(struct step *step, struct core_job *job)
{
    for (size_t i = 0; i < job->worker_count; i++)
        if (job->workers[i]->is_member && job->workers[i]->heard <= job->broken_at)
            return;

    if (partition_resolve(step, job))
        return;

    char *cause = job->break_reason;
    job->break_reason = NULL;
    job_touch(step, job);
    if (job->has_formed)
        job_count_failure(step, job, NULL, cause);
    else
        job_fail(step, job, STATUS_FAILED, cause);
}

/* A job that stops has as long for its last checkpoint as that takes, while any worker makes progress. */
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
        if (worker_sends_heartbeats(worker) && step->now - worker->heard > limit)
            training_lose(step, worker,
                          string_format("rank %u was silent for %gs (recovery.timeout)", worker->rank,
                                        (double)limit / 1e3));
    }

    if (job->break_reason && step->now - job->broken_at > CORE_FAILURE_WINDOW_MS)
        count_unexplained_break(step, job);
    cancellation_resume(step, job);
    if (!job->is_stopping && job->demand.stall_timeout_ms > 0) {
        stalls_tick(step, job);
        stragglers_tick(step, job);
    }
}
