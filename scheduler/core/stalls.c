/* Workers that are heard, but make no progress. There are two signs that one is stuck and not just slow: it
 * is idle, and others wait for it. With both it has recovery.stall_timeout, with one several times as long,
 * and with neither for ever. One that moves data has longer still. */
#include "base/memory.h"
#include "scheduler/core/step.h"

enum {
    ONE_SIGN_FACTOR = 6,
    TRANSFER_FACTOR = 36,
    STACK_DUMP_GRACE_MS = 5000,
};

void stalls_note_heartbeat(struct step *step, struct core_worker *worker, const struct event *event)
{
    struct core_job *job = worker->job;
    bool has_progressed = event->number || event->has_queued_reports;
    bool has_moved = has_progressed || event->activity == ACTIVITY_TRANSFERRING;
    if (event->number)
        job->progressed_at = step->now;
    if (has_moved)
        job->moved_at = step->now;
    if (event->activity != ACTIVITY_UNKNOWN) {
        worker->is_waiting = event->activity == ACTIVITY_WAITING;
        worker->work = event->work;
    }

    bool is_excused = worker->is_waiting || event->activity == ACTIVITY_DONE;
    if (is_excused || has_progressed)
        worker->progressed_at = step->now;
    if (is_excused || has_moved)
        worker->moved_at = step->now;
    if (is_excused || has_moved || event->activity == ACTIVITY_COMPUTING)
        worker->active_at = step->now;
}

/* A newcomer that waits to be let in says nothing against those who train. */
static bool is_awaited(const struct core_worker *worker)
{
    const struct core_job *job = worker->job;
    if (!worker->is_member && job->phase != GROUP_BROKEN)
        return false;
    for (size_t i = 0; i < job->worker_count; i++) {
        const struct core_worker *other = job->workers[i];
        if (other->state == WORKER_READY && other->is_waiting && (other->has_entered || !worker->has_entered))
            return true;
    }
    return false;
}

static void evict(struct step *step, struct core_worker *worker, const char *how, int64_t for_ms)
{
    char *cause =
        string_format("rank %u %s for %gs (recovery.stall_timeout)", worker->rank, how, (double)for_ms / 1e3);
    worker_note_failure(step, worker, cause);
    blame_node(step, worker, cause, worker->job->demand.stall_timeout_ms);
    emit(step, EFFECT_DUMP_STACK, worker);
    training_evict(step, worker, STACK_DUMP_GRACE_MS);
    job_count_failure(step, worker->job, worker, cause_with_node(step->core, worker, cause));
}

/* Time counts up to its latest heartbeat, since what it has done after that is not known. A job that is to be
 * cancelled has only its stop timeout to evict a worker and regroup in. */
static void check_progress(struct step *step, struct core_worker *worker)
{
    const struct core_job *job = worker->job;
    int64_t limit = job->demand.stall_timeout_ms, idle_ms = worker->heard - worker->active_at;
    int64_t idle_limit = job->cancellation && job->demand.stop_timeout_ms / 2 < limit
                             ? job->demand.stop_timeout_ms / 2
                             : limit;
    if (worker->heard - worker->progressed_at <= idle_limit)
        return;

    if (!is_awaited(worker)) {
        if (idle_ms > ONE_SIGN_FACTOR * limit)
            evict(step, worker, "was stuck", ONE_SIGN_FACTOR * limit);
    } else if (idle_ms > idle_limit) {
        evict(step, worker, "was stuck", idle_limit);
    } else if (worker->heard - worker->moved_at > ONE_SIGN_FACTOR * limit) {
        evict(step, worker, "kept the others waiting", ONE_SIGN_FACTOR * limit);
    } else if (worker->heard - worker->progressed_at > TRANSFER_FACTOR * limit) {
        evict(step, worker, "kept the others waiting", TRANSFER_FACTOR * limit);
    }
}

bool stalls_hold_up(const struct core_job *job)
{
    for (size_t i = 0; job->demand.stall_timeout_ms > 0 && i < job->worker_count; i++) {
        const struct core_worker *worker = job->workers[i];
        if (worker->is_member && worker->heard > worker->active_at && is_awaited(worker))
            return true;
    }
    return false;
}

/* A program shows no sign before it attaches, so it is held to the time that the others took. */
static void check_startup(struct step *step, struct core_worker *worker)
{
    struct core_job *job = worker->job;
    int64_t limit = job->demand.stall_timeout_ms, behind_ms = step->now - worker->placed_at - job->startup_ms;
    if (job->startup_ms == 0 && !job->has_formed)
        return;

    if (behind_ms > limit && !worker->is_late) {
        worker->is_late = true;
        job_touch(step, job);
    }
    if (worker->state == WORKER_STARTED && job->demand.has_programs && !worker->has_attached &&
        step->now - worker->progressed_at - job->startup_ms > ONE_SIGN_FACTOR * limit)
        evict(step, worker, "had not attached when the others had been ready", ONE_SIGN_FACTOR * limit);
}

/* No one worker is at fault. A new group finds out which of them can still reach each other. */
static void check_deadlock(struct step *step, struct core_job *job)
{
    int64_t limit = ONE_SIGN_FACTOR * job->demand.stall_timeout_ms;
    if ((job->phase != GROUP_FORMING && job->phase != GROUP_TRAINING) || step->now - job->moved_at <= limit)
        return;
    for (size_t i = 0; i < job->worker_count; i++)
        if (job->workers[i]->is_member && !job->workers[i]->is_waiting)
            return;
    training_break(step, job,
                   string_format("all workers waited for each other for %gs (recovery.stall_timeout)",
                                 (double)limit / 1e3));
}

void stalls_tick(struct step *step, struct core_job *job)
{
    for (size_t i = 0; !job->is_stopping && job->phase != GROUP_FINISHING && i < job->worker_count; i++) {
        struct core_worker *worker = job->workers[i];
        if (worker->state < WORKER_READY)
            check_startup(step, worker);
        if (worker_sends_heartbeats(worker))
            check_progress(step, worker);
    }
    if (!job->is_stopping)
        check_deadlock(step, job);
}
