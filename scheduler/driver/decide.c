#include "scheduler/driver/decide.h"

#include "base/clock.h"
#include "scheduler/dispatch/actor_orders.h"
#include "scheduler/dispatch/journals.h"
#include "scheduler/dispatch/node_orders.h"
#include "scheduler/dispatch/subscribers.h"
#include "scheduler/driver/finalize.h"
#include "scheduler/driver/persistence.h"

#include <stdlib.h>
#include <string.h>

static void take_change(struct scheduler *scheduler, uint32_t id)
{
    struct job *job = job_find(scheduler, id);
    const struct core_job *placed = core_job(&scheduler->core, id);
    job_drop_workers(job, placed);
    job->was_requeued |= placed->state == JOB_QUEUED && job->started > 0;
    if (placed->state == JOB_RUNNING && job->started == 0)
        job->started = (double)clock_unix_microseconds() / 1e6;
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

static void carry_out(struct scheduler *scheduler, const struct effect *effect)
{
    const struct core_worker *worker = core_worker(core_job(&scheduler->core, effect->job), effect->worker);
    if (effect->kind == EFFECT_STOP && worker && worker_takes_stop_order(worker))
        order_program_stop(scheduler, worker);

    if (effect->kind == EFFECT_STOP)
        order_stop(scheduler, effect->node, effect->job, effect->worker, effect->number);
    else if (effect->kind == EFFECT_DROP_NODE)
        node_drop(scheduler, effect->node);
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

/* If the store fails, running jobs go on and it is tried again at each tick. Nothing is acknowledged
 * meanwhile, and no job is seen to end. */
static void decide_once(struct scheduler *scheduler, struct event event)
{
    event.now = scheduler->now;
    struct effects effects = core_step(&scheduler->core, &event);
    for (size_t i = 0; i < effects.count; i++)
        if (effects.items[i].kind == EFFECT_CHANGED)
            take_change(scheduler, effects.items[i].job);

    if (scheduler->unstored.count > 0 && (effects.count > 0 || event.kind == EVENT_TICK))
        persistence_flush(scheduler, finalize_complete);

    for (size_t i = 0; i < effects.count; i++) {
        struct job *changed =
            effects.items[i].kind == EFFECT_CHANGED ? job_find(scheduler, effects.items[i].job) : NULL;
        if (changed)
            subscribers_locate(changed);
        carry_out(scheduler, &effects.items[i]);
    }
    free(effects.items);
}

/* These go before the event, which might be the job's success. */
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

void scheduler_decide(struct scheduler *scheduler, struct event event)
{
    report_failed_writes(scheduler);
    decide_once(scheduler, event);
}
