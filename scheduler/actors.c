/* The line that each actor keeps open. Its closing decides nothing: only the actor's node knows whether the
 * process is gone, and why. */
#include "rpc/files/chunks.h"
#include "rpc/proto/message.h"
#include "scheduler/driver.h"

#include <stdlib.h>
#include <string.h>

static struct event about(const struct link *link, enum event_kind kind)
{
    return (struct event){kind, .job = link->job, .worker = link->worker, .text = ""};
}

static void take_reply(struct link *link, const ActorReply *reply)
{
    struct worker *worker = scheduler_worker(link->scheduler, link->job, link->worker);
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

    struct job *job = scheduler_job(link->scheduler, link->job);
    if (job)
        followers_locate(job);
}

static void acknowledge(struct link *link)
{
    if (link->state != LINK_ATTACHED)
        return;
    ActorOrder order = ACTOR_ORDER__INIT;
    order.acknowledged = scheduler_worker(link->scheduler, link->job, link->worker)->acknowledged;
    const struct cursor *cursor = &scheduler_job(link->scheduler, link->job)->results.cursor;
    order.next_record = cursor->next_record;
    order.formed = cursor->formed;
    stream_send(link->stream, &order);
}

static void attach(struct link *link, const ActorHello *hello)
{
    struct worker *worker = hello && hello->actor
                                ? scheduler_worker(link->scheduler, hello->actor->job, hello->actor->worker)
                                : NULL;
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

static enum status take_chunk(const struct job *job, uint32_t worker, const FileChunk *chunk,
                              struct error *err)
{
    if (strncmp(chunk->name, OUTPUT_CHECKPOINTS "/", strlen(OUTPUT_CHECKPOINTS "/")) == 0)
        return checkpoints_take_chunk(job, worker, chunk, err);
    enum status status = chunk_write(job->results.folder, worker, chunk, err);
    return status == STATUS_OK && chunk->last && chunk->is_kept_in_checkpoints
               ? checkpoints_keep_weights(job, chunk->name, err)
               : status;
}

/* This is the fence: a worker that has been evicted may run on, but nothing that it says is kept. */
static void take_results(struct link *link, const ActorReport *report)
{
    struct scheduler *scheduler = link->scheduler;
    struct job *job = scheduler_job(scheduler, link->job);
    const struct core_job *placed = core_job(&scheduler->core, link->job);
    if (!core_worker(placed, link->worker)->is_member)
        return;

    struct error err;
    if (report->n_records > 0)
        job_record(scheduler, job, report->records, report->n_records);
    if (report->kind_case == ACTOR_REPORT__KIND_FILE && !job->fault)
        job_wrote(scheduler, job, take_chunk(job, link->worker, report->file, &err), &err);
    else if (report->kind_case == ACTOR_REPORT__KIND_CHECKPOINT &&
             report->checkpoint->generation >= placed->trained)
        checkpoints_take_part(scheduler, job, report->checkpoint);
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
        job_note(scheduler, scheduler_job(scheduler, link->job),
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

    struct worker *worker = scheduler_worker(link->scheduler, link->job, link->worker);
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
        scheduler_worker(link->scheduler, link->job, link->worker)->link = NULL;
    free(link);
}

void accept_actor(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    struct link *link = memory_new(1, sizeof *link);
    *link = (struct link){context, .stream = stream};
    stream_handle(stream, &(struct stream_handler){.message = take_report, .closed = detach}, link);
}
