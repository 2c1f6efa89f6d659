#include "scheduler/service/reports.h"

#include "base/clock.h"
#include "rpc/proto/generation.h"
#include "rpc/proto/message.h"
#include "scheduler/dispatch/actor_orders.h"
#include "scheduler/dispatch/journals.h"
#include "scheduler/dispatch/subscribers.h"
#include "scheduler/driver/decide.h"
#include "scheduler/state/failure.h"
#include "scheduler/storage/checkpoints.h"

#include <stdlib.h>

/* A worker holds itself to less than this, except when it sends what piled up while the scheduler was away.
 */
enum { MAX_QUEUED_BYTES = 16 << 20 };

struct queued_report {
    struct scheduler *scheduler;
    struct job *job;          /* it is not finalized before this has had its turn */
    uint32_t worker;          /* which may be gone by then */
    struct stream *returning; /* paused, if the report came from the worker's node and not on its own link */
    ActorReport *report;
    size_t bytes;
    bool is_from_member, is_outdated; /* as of its arrival */
    struct write *write;
};

/* What an I/O thread is told, and what it found. Only the report that has the turn needs one. */
struct write {
    int64_t spared_step;
    CheckpointPart *committed;
    enum status status;
    struct error err;
};

bool reports_are_backed_up(const struct worker *worker)
{
    return worker->queued_bytes > MAX_QUEUED_BYTES;
}

void reports_acknowledge(const struct job *job, const struct worker *worker)
{
    ActorOrder order = ACTOR_ORDER__INIT;
    order.acknowledged = worker->acknowledged;
    order.next_record = job->results.cursor.next_record;
    order.formed = job->results.cursor.formed;
    if (worker->link)
        stream_send(worker->link->stream, &order);
}

void report_take_reply(struct scheduler *scheduler, uint32_t job_id, uint32_t id, const ActorReply *reply)
{
    struct worker *worker = worker_find(scheduler, job_id, id);
    if (!worker)
        return;

    struct event event = {
        .kind = EVENT_WORKER_REPLIED,
        .job = job_id,
        .worker = id,
        .text = reply->error,
        .status = status_from_wire(reply->status),
        .call = (enum call)(reply->id % CALLS_PER_GENERATION),
        .generation = reply->id / CALLS_PER_GENERATION,
        .is_main = reply->result.len == 1 && reply->result.data[0] == 1,
    };
    job_find(scheduler, job_id)->was_voided |= event.status == STATUS_REJOIN;
    if (event.status == STATUS_OK && event.call == CALL_LISTEN) {
        message_free(worker->endpoint);
        worker->endpoint = message_unpack(&endpoint__descriptor, reply->result);
    } else if (event.call == CALL_PREPARE && reply->result.len > 0) {
        free(worker->address);
        worker->address = string_format("%.*s", (int)reply->result.len, (const char *)reply->result.data);
    }

    Breakage *breakage =
        event.status == STATUS_BROKEN ? message_unpack(&breakage__descriptor, reply->result) : NULL;
    if (breakage) {
        event.unreachable = breakage->unreachable;
        event.unreachable_count = breakage->n_unreachable;
    }
    scheduler_decide(scheduler, event);
    message_free(breakage);

    struct job *job = job_find(scheduler, job_id);
    if (job)
        subscribers_locate(job);
}

/* Records the membership event, and before it any rollback. */
static void take_group_ready(struct scheduler *scheduler, struct job *job, const GroupReady *group_ready)
{
    const struct cursor *cursor = &job->results.cursor;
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
        (group_ready->next_record < cursor->next_record || !job->was_requeued || job->was_voided))
        records[count++] = &rollback;
    if (job->membership && (uint64_t)job->membership->generation == group_ready->generation) {
        job->membership->step = group_ready->step;
        records[count++] = &membership;
    }

    results_note_group(&job->results, group_ready);
    if (!core_job(&scheduler->core, job->id)->is_stopping)
        failure_note_survival(job);
    job->was_requeued = job->was_voided = false;
    job->data = job->data ? job->data : string_copy(group_ready->data);
    job->fingerprint = job->fingerprint ? job->fingerprint : group_ready->fingerprint;
    job_record(scheduler, job, records, count);
    scheduler_decide(
        scheduler, (struct event){EVENT_JOB_STEPPED, .job = job->id, .number = results_step(&job->results)});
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

static void end_turn(struct queued_report *queued)
{
    struct worker *worker = worker_find(queued->scheduler, queued->job->id, queued->worker);
    if (queued->returning) {
        stream_resume(queued->returning);
    } else if (worker) {
        worker->queued_bytes -= queued->bytes;
        if (worker->link && !reports_are_backed_up(worker))
            stream_resume(worker->link->stream);
    }

    struct io_queues *queues = &queued->scheduler->io;
    uint32_t job = queued->job->id;
    message_free(queued->report);
    free(queued);
    io_queue_leave(queues, job);
}

/* Once whatever it brought has been written. */
static void finish(struct queued_report *queued)
{
    struct scheduler *scheduler = queued->scheduler;
    struct job *job = queued->job;
    if (queued->is_from_member)
        scheduler_decide(scheduler, (struct event){EVENT_JOB_STEPPED, .job = job->id,
                                                   .number = results_step(&job->results)});
    if (queued->report->kind_case == ACTOR_REPORT__KIND_REPLY)
        report_take_reply(scheduler, job->id, queued->worker, queued->report->reply);

    struct worker *worker = worker_find(scheduler, job->id, queued->worker);
    if (worker && !queued->returning) {
        worker->acknowledged = queued->report->number;
        reports_acknowledge(job, worker);
    }

    end_turn(queued);
}

static void finish_write(void *context)
{
    struct queued_report *queued = context;
    job_check_write(queued->scheduler, queued->job, queued->write->status, &queued->write->err);
    message_free(queued->write->committed);
    free(queued->write);
    finish(queued);
}

/* A worker and its node may both send one file. */
static uint64_t sender_of(const struct queued_report *queued)
{
    return queued->worker + (queued->returning ? UINT64_C(1) << 32 : 0);
}

/* I/O thread. */
static void write_chunk(void *context)
{
    const struct queued_report *queued = context;
    struct write *write = queued->write;
    write->status = checkpoints_write_chunk(&queued->job->checkpoints, sender_of(queued),
                                            queued->report->file, &write->err);
}

/* I/O thread. */
static void add_part(void *context)
{
    const struct queued_report *queued = context;
    struct write *write = queued->write;
    write->status = checkpoints_add_part(&queued->job->checkpoints, queued->report->checkpoint,
                                         write->spared_step, &write->committed, &write->err);
}

/* I/O thread. */
static void sync_checkpoint_event(void *context)
{
    const struct queued_report *queued = context;
    struct write *write = queued->write;
    write->status = checkpoints_mark_recorded(&queued->job->checkpoints, write->committed, &write->err);
    if (write->status == STATUS_OK)
        write->status = results_sync(&queued->job->results, &write->err);
}

static void part_added(void *context)
{
    struct queued_report *queued = context;
    if (queued->write->committed) {
        record_checkpoint(queued->scheduler, queued->job, queued->write->committed->step);
        io_pool_run(queued->scheduler->io.pool, sync_checkpoint_event, finish_write, queued);
    } else {
        finish_write(queued);
    }
}

static void start_write(struct queued_report *queued, loop_task *work, loop_task *done)
{
    const struct job *job = queued->job;
    queued->write = memory_new(1, sizeof *queued->write);
    queued->write->spared_step = clock_milliseconds() < job->fetched_until ? job->fetched_step : -1;
    io_pool_run(queued->scheduler->io.pool, work, done, queued);
}

/* A scheduler that is closing cannot acknowledge a report, so a job that goes on sends it again. Writing it
 * now would append some chunks twice. */
static bool is_left_to_next_scheduler(const struct scheduler *scheduler, const struct job *job)
{
    return scheduler->is_closing && !scheduler->private_results &&
           !job_has_ended(core_job(&scheduler->core, job->id));
}

/* Records, replies and a group's readiness need no I/O thread, so in an idle queue they are handled at once.
 */
static void begin_turn(void *context)
{
    struct queued_report *queued = context;
    struct job *job = queued->job;
    const ActorReport *report = queued->report;
    if (is_left_to_next_scheduler(queued->scheduler, job)) {
        end_turn(queued);
        return;
    }

    if (queued->is_from_member && report->n_records > 0)
        job_record(queued->scheduler, job, report->records, report->n_records);

    bool counts = queued->is_from_member && !queued->is_outdated;
    if (counts && report->kind_case == ACTOR_REPORT__KIND_GROUP_READY)
        take_group_ready(queued->scheduler, job, report->group_ready);

    if (counts && !job->write_error && report->kind_case == ACTOR_REPORT__KIND_FILE)
        start_write(queued, write_chunk, finish_write);
    else if (counts && !job->write_error && report->kind_case == ACTOR_REPORT__KIND_CHECKPOINT)
        start_write(queued, add_part, part_added);
    else
        finish(queued);
}

/* Whether it is about a generation that has been replaced. */
static bool is_outdated(const ActorReport *report, const struct core_job *placed)
{
    if (report->kind_case == ACTOR_REPORT__KIND_CHECKPOINT)
        return generation_of_scheduler(report->checkpoint->generation) < placed->trained;
    return report->kind_case == ACTOR_REPORT__KIND_GROUP_READY &&
           report->group_ready->generation < placed->trained;
}

static struct queued_report *queued_report_create(struct scheduler *scheduler, uint32_t job, uint32_t worker,
                                                  ActorReport *report)
{
    struct queued_report *queued = memory_new(1, sizeof *queued);
    *queued = (struct queued_report){
        .scheduler = scheduler,
        .job = job_find(scheduler, job),
        .worker = worker,
        .report = report,
        .bytes = protobuf_c_message_get_packed_size(&report->base),
        .is_outdated = is_outdated(report, core_job(&scheduler->core, job)),
    };
    return queued;
}

/* This is the fence. An evicted worker may run on, but nothing that arrives from it afterwards is kept. */
void report_enqueue(struct scheduler *scheduler, uint32_t job, struct worker *worker, ActorReport *report)
{
    struct queued_report *queued = queued_report_create(scheduler, job, worker->id, report);
    queued->is_from_member = core_worker(core_job(&scheduler->core, job), worker->id)->is_member;
    worker->received = report->number;
    worker->queued_bytes += queued->bytes;
    io_queue_enter(&scheduler->io, job, IO_IN_ORDER, begin_turn, queued);
}

/* Its worker may be dead by now, but was a member when it wrote it. */
void report_enqueue_returned(struct scheduler *scheduler, uint32_t job, uint32_t worker,
                             struct stream *stream)
{
    struct queued_report *queued = queued_report_create(scheduler, job, worker, stream_keep_message(stream));
    queued->is_from_member = true;
    queued->returning = stream;
    stream_pause(stream);
    io_queue_enter(&scheduler->io, job, IO_IN_ORDER, begin_turn, queued);
}
