#include "scheduler/service/actors.h"

#include "rpc/job/secrets.h"
#include "rpc/proto/message.h"
#include "scheduler/dispatch/journals.h"
#include "scheduler/driver/decide.h"
#include "scheduler/service/access.h"
#include "scheduler/service/reports.h"
#include "scheduler/state/demand.h"
#include "scheduler/state/node.h"
#include "scheduler/state/token.h"

#include <stdlib.h>

enum { PAUSED_HEARTBEAT_MS = 100 };

/* A command's rank becomes an actor only by attaching. */
static bool may_connect(const struct link *link, const ActorId *id)
{
    const struct core_worker *placed = core_worker(core_job(&link->scheduler->core, id->job), id->worker);
    return placed &&
           (!job_runs_command(placed->job) || (placed->job->demand.has_programs && placed->has_attached));
}

static void take_hello(struct link *link, const ActorHello *hello)
{
    const ActorId *id = hello ? hello->actor : NULL;
    if (id && !call_is_from_worker(link->stream, id->job)) {
        link_cut(&link, STATUS_FAILED, OUT_OF_SCOPE);
        return;
    }

    struct worker *worker =
        id && may_connect(link, id) ? worker_find(link->scheduler, id->job, id->worker) : NULL;
    if (!worker) {
        link_cut(&link, STATUS_INTERRUPTED, "this worker no longer counts");
        return;
    }

    link_cut(&worker->link, STATUS_BROKEN, "it has connected again");
    *link = (struct link){link->scheduler, link->stream, LINK_ATTACHED, .job = hello->actor->job,
                          .worker = worker->id};
    worker->link = link;
    worker->pid = hello->pid;
    reports_acknowledge(job_find(link->scheduler, link->job), worker);
    scheduler_decide(link->scheduler,
                     (struct event){EVENT_WORKER_CONNECTED, .job = link->job, .worker = link->worker});
    if (hello->reply && link->state == LINK_ATTACHED)
        report_take_reply(link->scheduler, link->job, link->worker, hello->reply);
}

static void take_heartbeat(struct link *link, struct worker *worker, const ActorReport *report)
{
    const char *stuck = report->kind_case == ACTOR_REPORT__KIND_STUCK ? report->stuck : NULL;
    struct scheduler *scheduler = link->scheduler;
    struct job *job = job_find(scheduler, link->job);
    const struct core_worker *placed = core_worker(core_job(&scheduler->core, link->job), link->worker);
    node_time_heartbeat(&scheduler->nodes[placed->node], link, heartbeat_of(job->submission->spec));
    if (stuck && !worker->stuck) {
        char *what = string_format("is stuck %s", stuck);
        job_note(scheduler, job, placed->rank, what);
        free(what);
    }
    free(worker->stuck);
    worker->stuck = stuck ? secrets_mask_string(secrets_of(job->submission->spec), stuck) : NULL;
    message_free(worker->profile);
    worker->profile = report->profile ? message_copy(report->profile) : NULL;
}

/* `heartbeat` may be NULL. */
static void note_heard(const struct link *link, bool has_progressed, const ActorReport *heartbeat)
{
    const struct worker *worker = worker_find(link->scheduler, link->job, link->worker);
    struct event event = {EVENT_WORKER_HEARD, .job = link->job, .worker = link->worker,
                          .has_queued_reports = worker && worker->received > worker->acknowledged,
                          .number = has_progressed};
    if (heartbeat)
        event.activity = (enum activity)heartbeat->activity;
    if (heartbeat && heartbeat->work)
        event.work =
            (struct work_done){heartbeat->work->steps, heartbeat->work->passes, heartbeat->work->seconds};
    scheduler_decide(link->scheduler, event);
}

/* A paused stream brings no heartbeats, and that must pass neither for the worker's silence nor for ours. */
static void stand_in_for_heartbeats(void *context)
{
    struct link *link = context;
    if (link->state == LINK_ATTACHED && stream_is_paused(link->stream)) {
        timer_start(link->scheduler->loop, &link->pause_timer, PAUSED_HEARTBEAT_MS, stand_in_for_heartbeats,
                    link);
        link->heartbeat_at = 0;
        if (stream_backlog(link->stream) == 0)
            reports_acknowledge(job_find(link->scheduler, link->job),
                                worker_find(link->scheduler, link->job, link->worker));
        note_heard(link, false, NULL);
    }
}

/* Heartbeats have no number, and do not wait for the reports before them. */
static void take_report(void *context, const void *message)
{
    struct link *link = context;
    const ActorReport *report = message;
    if (link->state == LINK_NEW) {
        take_hello(link, report->kind_case == ACTOR_REPORT__KIND_HELLO ? report->hello : NULL);
        return;
    }

    struct scheduler *scheduler = link->scheduler;
    struct worker *worker = worker_find(scheduler, link->job, link->worker);
    bool has_progressed = report->number > 0 || report->progress != worker->progress;
    bool is_heartbeat = report->number == 0;
    if (is_heartbeat) {
        worker->progress = report->progress;
        take_heartbeat(link, worker, report);
    }
    if (report->number > worker->received)
        report_enqueue(scheduler, link->job, worker, stream_keep_message(link->stream));
    else
        reports_acknowledge(job_find(scheduler, link->job), worker);

    note_heard(link, has_progressed, is_heartbeat ? report : NULL);
    if (link->state == LINK_ATTACHED && reports_are_backed_up(worker)) {
        stream_pause(link->stream);
        stand_in_for_heartbeats(link);
    }
}

static void detach(void *context, enum status status, const char *why)
{
    (void)status, (void)why;
    struct link *link = context;
    if (link->state == LINK_ATTACHED)
        worker_find(link->scheduler, link->job, link->worker)->link = NULL;
    timer_stop(link->scheduler->loop, &link->pause_timer);
    free(link);
}

void accept_actor(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    struct link *link = memory_new(1, sizeof *link);
    *link = (struct link){context, .stream = stream};
    stream_handle(stream, &(struct stream_handler){.message = take_report, .closed = detach}, link);
}
