#include "scheduler/service/hosting.h"

#include "rpc/proto/message.h"
#include "scheduler/dispatch/info.h"
#include "scheduler/driver/decide.h"
#include "scheduler/service/admission.h"
#include "scheduler/state/demand.h"
#include "scheduler/state/node.h"
#include "scheduler/state/token.h"

#include <stdio.h>
#include <unistd.h>

#define INTERRUPTED "the program was interrupted"

enum { ONLY_NODE = 0, ONLY_WORKER = 0 };

static void report(const struct hosting *hosting, enum event_kind kind, const char *text)
{
    scheduler_decide(hosting->scheduler, (struct event){kind, .node = ONLY_NODE, .job = hosting->job,
                                                        .worker = ONLY_WORKER, .text = text});
}

static void add_node(struct scheduler *scheduler, int64_t cpus)
{
    struct text labels = {0};
    NodeHello hello = NODE_HELLO__INIT;
    hello.name = "local";
    hello.host = "127.0.0.1";
    hello.cpus = cpus;
    scheduler_decide(scheduler, node_adopt_hello(scheduler, &hello, &labels));
    text_free(&labels);
}

enum status hosting_begin(struct hosting *hosting, Submission *submission, struct attachment *ticket,
                          struct error *err)
{
    struct scheduler *scheduler = hosting->scheduler;
    add_node(scheduler, submission->spec->resources->cpus);
    enum status status = admit_at_once(scheduler, submission, &hosting->job, err);
    if (status != STATUS_OK)
        return status;

    const struct job *job = job_find(scheduler, hosting->job);
    *ticket =
        (struct attachment){ticket->contact, job->id, ONLY_WORKER, -1, heartbeat_of(job->submission->spec)};
    snprintf(ticket->contact.token, sizeof ticket->contact.token, "%.64s",
             token_of_job(scheduler, job).string);
    report(hosting, EVENT_WORKER_STARTED, NULL);
    return STATUS_OK;
}

void hosting_tick(const struct hosting *hosting)
{
    report(hosting, EVENT_NODE_HEARD, NULL);
    report(hosting, EVENT_WORKER_HEARD, NULL);
}

void hosting_interrupt(struct hosting *hosting)
{
    hosting->is_interrupted = true;
    scheduler_decide(hosting->scheduler, (struct event){EVENT_JOB_CANCELLED, .job = hosting->job,
                                                        .text = INTERRUPTED, .number = -1});
}

/* The program's children may keep its stream open after it has died. And where a node would kill the program,
 * we can only leave. One that was refused stops us when it has its answer: if we left as soon as we had sent
 * that, it could find the connection closed before it had read it. */
static bool has_left(void *context)
{
    struct hosting *hosting = context;
    const struct core_worker *placed =
        core_worker(core_job(&hosting->scheduler->core, hosting->job), ONLY_WORKER);
    bool is_stopping = placed->state == WORKER_STOPPING;
    hosting->has_connected |= worker_find(hosting->scheduler, hosting->job, ONLY_WORKER)->link != NULL;
    return getppid() != hosting->program || (is_stopping && placed->grace_ms == 0) ||
           ((hosting->has_connected || hosting->is_interrupted) && !server_has_calls(hosting->server));
}

static void report_exit(const struct hosting *hosting)
{
    const struct core_job *placed = core_job(&hosting->scheduler->core, hosting->job);
    if (core_worker(placed, ONLY_WORKER)->is_done)
        report(hosting, EVENT_WORKER_FINISHED, NULL);
    else if (placed->break_reason) /* a lone worker leaves its generation only to stop */
        report(hosting, EVENT_JOB_CANCELLED, INTERRUPTED);
    else
        report(hosting, EVENT_WORKER_ENDED, "went away before training ended");
    report(hosting, EVENT_WORKER_EXITED, "");
}

static bool has_ended(void *context)
{
    const struct hosting *hosting = context;
    return !job_find(hosting->scheduler, hosting->job);
}

enum status hosting_await_end(struct hosting *hosting, struct error *err)
{
    struct scheduler *scheduler = hosting->scheduler;
    loop_await(scheduler->loop, has_left, hosting, LOOP_FOR_EVER);
    bool has_failed_here = job_find(scheduler, hosting->job)->write_error != NULL;
    report_exit(hosting);
    loop_await(scheduler->loop, has_ended, hosting, LOOP_FOR_EVER);

    JobUpdate *end;
    enum status status = job_look_up(scheduler, hosting->job, &end, err);
    if (status == STATUS_OK)
        status = error_set(err, status_from_wire(end->status), "%s",
                           has_failed_here && end->info->why_case ? end->info->error : "");
    message_free(end);
    return status;
}
