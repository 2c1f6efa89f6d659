/* The stream that each node agent keeps open. The node is lost when it closes. */
#include "base/memory.h"
#include "scheduler/driver.h"

#include <stdlib.h>

struct node_link {
    struct scheduler *scheduler;
    struct stream *stream;
    bool joined;
    uint32_t node;
};

static void join(struct node_link *link, const NodeHello *hello)
{
    struct scheduler *scheduler = link->scheduler;
    link->joined = true;
    link->node = (uint32_t)scheduler->node_count;
    *APPEND(scheduler->nodes, scheduler->node_count) = (struct node){link->stream, string_copy(hello->host)};
    scheduler_decide(scheduler, (struct event){EVENT_NODE_JOINED, .text = hello->name, .cpus = hello->cpus,
                                               .gpus = hello->gpus});
}

static void take_output(struct scheduler *scheduler, const Output *output)
{
    if (!scheduler_find_worker(scheduler, output->actor))
        return;

    struct error err;
    uint32_t job = output->actor->job;
    enum status status =
        results_add_output(scheduler->jobs[job].results, output->actor->worker, output->text, &err);
    scheduler_wrote(scheduler, job, status, &err);
}

static void take_exit(struct scheduler *scheduler, const ActorExit *exit)
{
    if (exit->actor)
        scheduler_decide(scheduler, (struct event){EVENT_ACTOR_EXITED, .job = exit->actor->job,
                                                   .worker = exit->actor->worker, .text = exit->fault});
}

static void take_report(void *context, const void *message)
{
    struct node_link *link = context;
    const NodeReport *report = message;
    if (link->joined == (report->kind_case == NODE_REPORT__KIND_HELLO)) {
        stream_finish(link->stream, STATUS_INVALID, "a node says hello first, and once");
        return;
    }

    if (report->kind_case == NODE_REPORT__KIND_HELLO)
        join(link, report->hello);
    else if (report->kind_case == NODE_REPORT__KIND_OUTPUT)
        take_output(link->scheduler, report->output);
    else if (report->kind_case == NODE_REPORT__KIND_EXIT)
        take_exit(link->scheduler, report->exit);
    scheduler_decide(link->scheduler, (struct event){EVENT_NODE_HEARD, .node = link->node});
}

static void hang_up(void *context)
{
    struct node_link *link = context;
    stream_finish(link->stream, STATUS_OK, "");
}

static void lose(void *context, enum status status, const char *why)
{
    (void)status, (void)why;
    struct node_link *link = context;
    if (link->joined) {
        link->scheduler->nodes[link->node].stream = NULL;
        scheduler_decide(link->scheduler, (struct event){EVENT_NODE_LOST, .node = link->node});
    }
    free(link);
}

void accept_node(void *context, struct stream *stream)
{
    struct node_link *link = memory_new(1, sizeof *link);
    link->scheduler = context;
    link->stream = stream;
    stream_handle(
        stream, &(struct stream_handler){.message = take_report, .exhausted = hang_up, .closed = lose}, link);
}
