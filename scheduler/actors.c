/* The stream that each actor keeps open. Its closing decides nothing: only the actor's node knows
 * whether the process is gone, and why. */
#include "base/memory.h"
#include "rpc/proto/message.h"
#include "scheduler/driver.h"

#include <stdlib.h>

struct actor_link {
    struct scheduler *scheduler;
    struct stream *stream;
    bool attached;
    ActorId id;
};

static void tell_core(struct actor_link *link, enum event_kind kind, enum status status, const char *text)
{
    scheduler_decide(link->scheduler, (struct event){kind, .job = link->id.job, .worker = link->id.worker,
                                                     .status = status, .text = text});
}

static void attach(struct actor_link *link, const ActorReport *report)
{
    bool is_hello = report->kind_case == ACTOR_REPORT__KIND_HELLO;
    struct worker *worker = is_hello ? scheduler_find_worker(link->scheduler, report->hello->actor) : NULL;
    if (!worker || worker->pid) {
        stream_finish(link->stream, STATUS_INVALID, "no such actor is expected");
        return;
    }

    link->attached = true;
    link->id.job = report->hello->actor->job;
    link->id.worker = report->hello->actor->worker;
    worker->stream = link->stream;
    worker->pid = report->hello->pid;
    tell_core(link, EVENT_ACTOR_ATTACHED, STATUS_OK, "");
}

static void take_reply(struct actor_link *link, struct worker *worker, const ActorReply *reply)
{
    enum status status = reply->outcome ? status_from_wire(reply->outcome->status) : STATUS_OK;
    if (status == STATUS_OK && link->scheduler->core.jobs[link->id.job].call == CALL_LISTEN) {
        message_free(worker->endpoint);
        worker->endpoint = message_unpack(&endpoint__descriptor, reply->result);
        if (!worker->endpoint) {
            tell_core(link, EVENT_ACTOR_REPLIED, STATUS_FAILED, "its address is malformed");
            return;
        }
    }
    tell_core(link, EVENT_ACTOR_REPLIED, status, reply->outcome ? reply->outcome->error : "");
}

static void store(struct actor_link *link, const ActorReport *report)
{
    struct error err;
    struct results *results = link->scheduler->jobs[link->id.job].results;
    enum status status = results_add_records(results, report->records, report->n_records, &err);
    scheduler_wrote(link->scheduler, link->id.job, status, &err);

    if (report->kind_case == ACTOR_REPORT__KIND_FILE)
        scheduler_wrote(link->scheduler, link->id.job, results_add_chunk(results, report->file, &err), &err);
}

static void take_report(void *context, const void *message)
{
    struct actor_link *link = context;
    const ActorReport *report = message;
    if (!link->attached) {
        attach(link, report);
        return;
    }

    struct worker *worker = scheduler_find_worker(link->scheduler, &link->id);
    if (!worker) {
        stream_finish(link->stream, STATUS_INTERRUPTED, "the job has ended");
        return;
    }

    store(link, report);
    if (report->kind_case == ACTOR_REPORT__KIND_REPLY)
        take_reply(link, worker, report->reply);
    else
        tell_core(link, EVENT_ACTOR_HEARD, STATUS_OK, "");
}

static void hang_up(void *context)
{
    struct actor_link *link = context;
    stream_finish(link->stream, STATUS_OK, "");
}

static void detach(void *context, enum status status, const char *why)
{
    (void)status, (void)why;
    struct actor_link *link = context;
    if (link->attached)
        link->scheduler->jobs[link->id.job].workers[link->id.worker].stream = NULL;
    free(link);
}

void accept_actor(void *context, struct stream *stream)
{
    struct actor_link *link = memory_new(1, sizeof *link);
    link->scheduler = context;
    link->stream = stream;
    stream_handle(stream,
                  &(struct stream_handler){.message = take_report, .exhausted = hang_up, .closed = detach},
                  link);
}
