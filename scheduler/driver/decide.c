#include "scheduler/driver/decide.h"

#include "base/clock.h"
#include "base/memory.h"
#include "rpc/job/secrets.h"
#include "scheduler/dispatch/actor_orders.h"
#include "scheduler/dispatch/journals.h"
#include "scheduler/dispatch/node_orders.h"
#include "scheduler/dispatch/subscribers.h"
#include "scheduler/driver/dependencies.h"
#include "scheduler/driver/finalize.h"
#include "scheduler/driver/persistence.h"
#include "scheduler/driver/time_limits.h"
#include "scheduler/state/failure.h"

#include <stdlib.h>
#include <string.h>

static void take_change(struct scheduler *scheduler, uint32_t id)
{
    struct job *job = job_find(scheduler, id);
    const struct core_job *placed = core_job(&scheduler->core, id);
    job_drop_workers(job, placed);
    job->was_requeued |= placed->state == JOB_QUEUED && job->started > 0;
    if (placed->state == JOB_RUNNING && job->started == 0)
        job->started = clock_unix_seconds();
    time_limit_update(scheduler, job, placed->state == JOB_RUNNING);
    if (job_has_ended(placed))
        finalize_begin(scheduler, job);
    else
        job->live_state = placed->state;
    persistence_mark(scheduler, job);
}

static void report_avoidance(struct scheduler *scheduler, const struct effect *effect)
{
    const struct core_node *node = &scheduler->core.nodes[effect->node];
    const struct core_job *placed = core_job(&scheduler->core, effect->job);
    AvoidRecord avoid = AVOID_RECORD__INIT;
    avoid.node = node->name;
    avoid.seconds = (double)effect->number / 1e3;
    if (!placed) {
        scheduler_log(scheduler, "node %s is avoided for %gs: %s", node->name, avoid.seconds,
                      node->record.cause);
        return;
    }

    avoid.step = placed->step;
    avoid.reason = core_suspect(placed, effect->node)->record.cause;
    scheduler_log(scheduler, "job %u avoids node %s for %gs: %.*s", placed->id, node->name, avoid.seconds,
                  (int)strcspn(avoid.reason, "\n"), avoid.reason);
    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_AVOID;
    record.avoid = &avoid;
    if (!job_has_ended(placed))
        job_record(scheduler, job_find(scheduler, placed->id), (Record *[]){&record}, 1);
}

static void record_attempt(struct scheduler *scheduler, const struct effect *effect)
{
    static const struct {
        int64_t flag;
        Record__KindCase kind;
    } kinds[] = {{ATTEMPT_RESTARTED, RECORD__KIND_RESTART},
                 {ATTEMPT_MOVED, RECORD__KIND_MOVE},
                 {ATTEMPT_RESIZED, RECORD__KIND_RESIZE}};

    const struct core_job *placed = core_job(&scheduler->core, effect->job);
    AttemptRecord attempt = ATTEMPT_RECORD__INIT;
    attempt.reason = placed->cause ? placed->cause : attempt.reason;
    attempt.world_size = placed->world_size;
    for (size_t i = 0; i < placed->former_node_count; i++)
        *APPEND(attempt.nodes, attempt.n_nodes) = scheduler->core.nodes[placed->former_nodes[i]].name;

    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        Record record = RECORD__INIT;
        record.kind_case = kinds[i].kind;
        record.restart = &attempt; /* the three share their place */
        if (effect->number & kinds[i].flag)
            job_record(scheduler, job_find(scheduler, placed->id), (Record *[]){&record}, 1);
    }
    free(attempt.nodes);
    failure_note_survival(job_find(scheduler, placed->id));
}

/* What must be noted before the decision is stored. */
static void take_note(struct scheduler *scheduler, const struct effect *effect)
{
    if (effect->kind == EFFECT_FAILED)
        failure_record(scheduler, job_find(scheduler, effect->job), effect);
    else if (effect->kind == EFFECT_NEW_ATTEMPT)
        record_attempt(scheduler, effect);
    else if (effect->kind == EFFECT_CHANGED)
        take_change(scheduler, effect->job);
}

static void carry_out(struct scheduler *scheduler, const struct effect *effect)
{
    const struct core_worker *worker = core_worker(core_job(&scheduler->core, effect->job), effect->worker);
    if (effect->kind == EFFECT_STOP && worker && worker_takes_stop_order(worker))
        order_program_stop(scheduler, worker);

    if (effect->kind == EFFECT_STOP)
        order_stop(scheduler, effect->node, effect->job, effect->worker, effect->number);
    else if (effect->kind == EFFECT_DROP_NODE)
        node_drop(scheduler, effect->node, effect->text);
    else if (effect->kind == EFFECT_SPAWN && worker)
        order_spawn(scheduler, worker);
    else if (effect->kind == EFFECT_CALL && worker)
        order_call(scheduler, worker, effect->call);
    else if (effect->kind == EFFECT_STOP_REQUEST && worker)
        order_stop_request(scheduler, worker);
    else if (effect->kind == EFFECT_DUMP_STACK && worker)
        order_stack_dump(scheduler, worker);
    else if (effect->kind == EFFECT_AVOID)
        report_avoidance(scheduler, effect);
}

/* All that a worker says of itself enters the core here, and may go from there into events and listings. */
static struct effects step_core(struct scheduler *scheduler, struct event event)
{
    const struct job *job = event.text ? job_find(scheduler, event.job) : NULL;
    char *masked = job ? secrets_mask_string(secrets_of(job->submission->spec), event.text) : NULL;
    event.text = masked ? masked : event.text;
    event.now = scheduler->now;
    struct effects effects = core_step(&scheduler->core, &event);
    free(masked);
    return effects;
}

/* If the store fails, running jobs go on and it is tried again at each tick. Nothing is acknowledged
 * meanwhile, and no job is seen to end. */
static void decide_once(struct scheduler *scheduler, struct event event)
{
    struct effects effects = step_core(scheduler, event);
    for (size_t i = 0; i < effects.count; i++)
        take_note(scheduler, &effects.items[i]);

    if (scheduler->unstored.count > 0 && (effects.count > 0 || event.kind == EVENT_TICK))
        persistence_flush(scheduler, finalize_complete);

    for (size_t i = 0; i < effects.count; i++) {
        struct job *changed =
            effects.items[i].kind == EFFECT_CHANGED ? job_find(scheduler, effects.items[i].job) : NULL;
        if (changed)
            subscribers_locate(changed);
        carry_out(scheduler, &effects.items[i]);
    }
    effects_free(&effects);
}

static void report_failed_writes(struct scheduler *scheduler)
{
    while (scheduler->failed_writes.count > 0) {
        const struct job *job =
            job_find(scheduler, scheduler->failed_writes.items[--scheduler->failed_writes.count]);
        if (job)
            decide_once(scheduler,
                        (struct event){EVENT_JOB_WRITE_FAILED, .job = job->id, .text = job->write_error});
    }
}

void scheduler_catch_up(struct scheduler *scheduler)
{
    struct text text = {0};
    report_failed_writes(scheduler);
    for (struct event event; dependencies_next(scheduler, &event, &text);)
        decide_once(scheduler, event);
    text_free(&text);
}

/* A write that has failed goes before the event, which might be the job's success. */
void scheduler_decide(struct scheduler *scheduler, struct event event)
{
    scheduler_catch_up(scheduler);
    decide_once(scheduler, event);
}

void scheduler_tick(struct scheduler *scheduler)
{
    for (const struct job *job; (job = time_limits_next_overdue(scheduler));) {
        char *why = string_format("it reached its time_limit of %s",
                                  format_duration((double)job->submission->spec->time_limit / 1e3).string);
        scheduler_decide(scheduler,
                         (struct event){EVENT_JOB_CANCELLED, .job = job->id, .text = why, .number = -1});
        free(why);
    }
    scheduler_decide(scheduler, (struct event){.kind = EVENT_TICK});
}
