#include "scheduler/service/actors.h"

#include "base/clock.h"
#include "rpc/proto/message.h"
#include "scheduler/dispatch/actor_orders.h"
#include "scheduler/dispatch/journals.h"
#include "scheduler/dispatch/subscribers.h"
#include "scheduler/driver/decide.h"
#include "scheduler/storage/checkpoints.h"

#include <stdlib.h>

static struct event about(const struct link *link, enum event_kind kind)
{
    return (struct event){kind, .job = link->job, .worker = link->worker, .text = ""};
}

static void take_reply(struct link *link, const ActorReply *reply)
{
    struct worker *worker = worker_find(link->scheduler, link->job, link->worker);
    struct event event = about(link, EVENT_WORKER_REPLIED);
    event.call = (enum call)(reply->id % CALLS_PER_GENERATION);
    event.generation = reply->id / CALLS_PER_GENERATION;
    event.status = status_from_wire(reply->status);
    event.text = reply->error;

    if (event.status == STATUS_OK && event.call == CALL_LISTEN) {
        message_free(worker->endpoint);
        worker->endpoint = message_unpack(&endpoint__descriptor, reply->result);
    } else if (event.call == CALL_PREPARE && reply->result.len > 0) {
        free(worker->address);
        worker->address = string_format("%.*s", (int)reply->result.len, (const char *)reply->result.data);
    }
    scheduler_decide(link->scheduler, event);

    struct job *job = job_find(link->scheduler, link->job);
    if (job)
        subscribers_locate(job);
}

static void acknowledge(struct link *link)
{
    if (link->state != LINK_ATTACHED)
        return;
    ActorOrder order = ACTOR_ORDER__INIT;
    order.acknowledged = worker_find(link->scheduler, link->job, link->worker)->acknowledged;
    const struct cursor *cursor = &job_find(link->scheduler, link->job)->results.cursor;
    order.next_record = cursor->next_record;
    order.formed = cursor->formed;
    stream_send(link->stream, &order);
}

static void attach(struct link *link, const ActorHello *hello)
{
    struct worker *worker =
        hello && hello->actor ? worker_find(link->scheduler, hello->actor->job, hello->actor->worker) : NULL;
    if (!worker) {
        link_cut(&link, STATUS_INTERRUPTED, "this worker no longer counts");
        return;
    }

    link_cut(&worker->link, STATUS_BROKEN, "it has a newer line");
    *link = (struct link){link->scheduler, link->stream, LINK_ATTACHED, .job = hello->actor->job,
                          .worker = worker->id};
    worker->link = link;
    worker->pid = hello->pid;
    acknowledge(link);
    scheduler_decide(link->scheduler, about(link, EVENT_WORKER_ATTACHED));
    if (hello->reply && link->state == LINK_ATTACHED)
        take_reply(link, hello->reply);
}

static void membership_formed(struct scheduler *scheduler, struct job *job, const GroupReady *group_ready)
{
    struct cursor *cursor = &job->results.cursor;
    if (group_ready->generation <= cursor->formed)
        return;

    PointRecord point = POINT_RECORD__INIT;
    point.step = group_ready->step;
    Record rollback = RECORD__INIT, membership = RECORD__INIT, *records[2];
    rollback.kind_case = RECORD__KIND_ROLLBACK;
    rollback.rollback = &point;
    membership.kind_case = RECORD__KIND_MEMBERSHIP;
    membership.membership = job->membership;

    /* A job that was queued again with a checkpoint of its last step has lost nothing. */
    size_t count = 0;
    if (group_ready->is_restored && cursor->formed &&
        (group_ready->next_record < cursor->next_record || !job->was_requeued))
        records[count++] = &rollback;
    if (job->membership && (uint64_t)job->membership->generation == group_ready->generation) {
        job->membership->step = group_ready->step;
        records[count++] = &membership;
    }

    cursor->formed = group_ready->generation;
    if (group_ready->is_restored)
        cursor->next_record = group_ready->next_record;
    job->was_requeued = false;
    job->data = job->data ? job->data : string_copy(group_ready->data);
    job_record(scheduler, job, records, count);
    scheduler_decide(scheduler,
                     (struct event){EVENT_JOB_FORMED, .job = job->id, .generation = group_ready->generation});
}

static void record_checkpoint(struct scheduler *scheduler, struct job *job, int64_t step)
{
    PointRecord point = POINT_RECORD__INIT;
    point.step = step;
    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_CHECKPOINT;
    record.checkpoint = &point;
    job_record(scheduler, job, (Record *[]){&record}, 1);
}

static void take_part(struct scheduler *scheduler, struct job *job, const CheckpointPart *part)
{
    struct error err;
    CheckpointPart *committed;
    int64_t spared_step = clock_milliseconds() < job->fetched_until ? job->fetched_step : -1;
    job_check_write(scheduler, job,
                    checkpoints_add_part(&job->checkpoints, part, spared_step, &committed, &err), &err);
    if (committed) {
        record_checkpoint(scheduler, job, part->step);
        job_check_write(scheduler, job, checkpoints_mark_recorded(&job->checkpoints, committed, &err), &err);
        job_check_write(scheduler, job, results_sync(&job->results, &err), &err);
    }
    message_free(committed);
}

/* This is the fence: a worker that has been evicted may run on, but nothing that it says is kept. */
static void take_results(struct link *link, const ActorReport *report)
{
    struct scheduler *scheduler = link->scheduler;
    struct job *job = job_find(scheduler, link->job);
    const struct core_job *placed = core_job(&scheduler->core, link->job);
    if (!core_worker(placed, link->worker)->is_member)
        return;

    struct error err;
    if (report->n_records > 0)
        job_record(scheduler, job, report->records, report->n_records);
    if (report->kind_case == ACTOR_REPORT__KIND_FILE && !job->write_error)
        job_check_write(scheduler, job,
                        checkpoints_write_chunk(&job->checkpoints, link->worker, report->file, &err), &err);
    else if (report->kind_case == ACTOR_REPORT__KIND_CHECKPOINT && !job->write_error &&
             report->checkpoint->generation >= placed->trained)
        take_part(scheduler, job, report->checkpoint);
    else if (report->kind_case == ACTOR_REPORT__KIND_GROUP_READY &&
             report->group_ready->generation >= placed->trained)
        membership_formed(scheduler, job, report->group_ready);

    if (link->state == LINK_ATTACHED)
        scheduler_decide(scheduler, (struct event){EVENT_JOB_STEPPED, .job = link->job,
                                                   .number = results_step(&job->results)});
}

static void take_heartbeat(struct link *link, struct worker *worker, const ActorReport *report)
{
    const char *stuck = report->kind_case == ACTOR_REPORT__KIND_STUCK ? report->stuck : NULL;
    struct scheduler *scheduler = link->scheduler;
    if (stuck && !worker->stuck) {
        char *what = string_format("is stuck %s", stuck);
        job_note(scheduler, job_find(scheduler, link->job),
                 core_worker(core_job(&scheduler->core, link->job), link->worker)->rank, what);
        free(what);
    }
    free(worker->stuck);
    worker->stuck = stuck ? string_copy(stuck) : NULL;
    message_free(worker->profile);
    worker->profile = report->profile ? message_copy(report->profile) : NULL;
}

static void take_report(void *context, const void *message)
{
    struct link *link = context;
    const ActorReport *report = message;
    if (link->state == LINK_NEW) {
        attach(link, report->kind_case == ACTOR_REPORT__KIND_HELLO ? report->hello : NULL);
        return;
    }

    struct worker *worker = worker_find(link->scheduler, link->job, link->worker);
    struct event heard = about(link, EVENT_WORKER_HEARD);
    heard.number = report->number > 0 || report->progress != worker->progress;
    if (report->number == 0) {
        worker->progress = report->progress;
        take_heartbeat(link, worker, report);
    } else if (report->number > worker->acknowledged) {
        worker->acknowledged = report->number;
        take_results(link, report);
        if (link->state == LINK_ATTACHED && report->kind_case == ACTOR_REPORT__KIND_REPLY)
            take_reply(link, report->reply);
    }
    acknowledge(link);
    scheduler_decide(link->scheduler, heard);
}

static void detach(void *context, enum status status, const char *why)
{
    (void)status, (void)why;
    struct link *link = context;
    if (link->state == LINK_ATTACHED)
        worker_find(link->scheduler, link->job, link->worker)->link = NULL;
    free(link);
}

void accept_actor(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    struct link *link = memory_new(1, sizeof *link);
    *link = (struct link){context, .stream = stream};
    stream_handle(stream, &(struct stream_handler){.message = take_report, .closed = detach}, link);
}
