#include "scheduler/service/nodes.h"

#include "rpc/job/keywords.h"
#include "rpc/proto/message.h"
#include "scheduler/dispatch/journals.h"
#include "scheduler/dispatch/node_orders.h"
#include "scheduler/driver/decide.h"
#include "scheduler/state/failure.h"
#include "scheduler/state/node.h"

#include <stdlib.h>

enum status node_drain(struct scheduler *scheduler, uint32_t node, enum drain drain, struct error *err)
{
    const NodeHello *hello = scheduler->nodes[node].hello;
    enum status status = store_write_node(scheduler->store, hello->name, hello, (int)drain, err);
    if (status == STATUS_OK || drain == DRAIN_SHUTDOWN)
        scheduler_decide(scheduler, (struct event){EVENT_NODE_DRAINED, .node = node, .number = drain});
    return status;
}

static bool is_running(const NodeHello *hello, const struct core_worker *worker)
{
    for (size_t i = 0; i < hello->n_actors; i++)
        if (hello->actors[i]->job == worker->job->id && hello->actors[i]->worker == worker->id)
            return true;
    return false;
}

/* NULL unless it is placed on that node. */
static const struct core_worker *placed_on(const struct scheduler *scheduler, uint32_t node,
                                           const ActorId *id)
{
    const struct core_worker *worker =
        id ? core_worker(core_job(&scheduler->core, id->job), id->worker) : NULL;
    return worker && worker->node == node ? worker : NULL;
}

/* Repeats the orders that may have been lost, and ends any worker that only one side knows of. */
static void reconcile(struct scheduler *scheduler, uint32_t node, const NodeHello *hello)
{
    for (size_t i = 0; i < hello->n_actors; i++)
        if (!placed_on(scheduler, node, hello->actors[i]))
            order_stop(scheduler, node, hello->actors[i]->job, hello->actors[i]->worker, 0);

    struct event *exits = NULL;
    size_t count = 0;
    for (const struct core_worker *worker = scheduler->core.nodes[node].workers; worker;
         worker = worker->next) {
        if (is_running(hello, worker) && worker->state == WORKER_STOPPING)
            order_stop(scheduler, node, worker->job->id, worker->id, worker->grace_ms);
        else if (!is_running(hello, worker) && worker->state == WORKER_SPAWNED)
            order_spawn(scheduler, worker);
        else if (!is_running(hello, worker) && worker->state != WORKER_RESERVED)
            *APPEND(exits, count) =
                (struct event){EVENT_WORKER_EXITED, .job = worker->job->id, .worker = worker->id,
                               .text = "ended while the scheduler was away", .number = 1};
    }
    for (size_t i = 0; i < count; i++)
        scheduler_decide(scheduler, exits[i]);
    free(exits);
}

/* A command that ignored its training keys or --resume has not done what was asked of it. */
static void take_finish(struct scheduler *scheduler, const ActorId *id, bool owes_files)
{
    scheduler_decide(scheduler, (struct event){EVENT_WORKER_FINISHED, .job = id->job, .worker = id->worker,
                                               .owes_files = owes_files});
    const struct core_job *placed = core_job(&scheduler->core, id->job);
    struct text needs = {0};
    if (placed && placed->demand.kind == KIND_COMMAND && placed->finished == placed->world_size)
        command_list_training_keys(job_find(scheduler, id->job)->submission->spec, &needs);
    if (needs.length == 0)
        return;

    char *why = string_format("nothing took up %s: the command ran to its end without making a troupe.Loop, "
                              "Strategy or Trainer",
                              needs.data);
    scheduler_decide(scheduler, (struct event){EVENT_JOB_REFUSED, .job = id->job, .text = why});
    free(why);
    text_free(&needs);
}

static void take_finished_commands(struct scheduler *scheduler, uint32_t node, const NodeHello *hello)
{
    for (size_t i = 0; i < hello->n_finished; i++)
        if (placed_on(scheduler, node, hello->finished[i]))
            take_finish(scheduler, hello->finished[i], true);
}

/* A restarted agent replaces the earlier one of its name, unless that one is still up. Stores the node. */
static enum status replace_old_agent(struct scheduler *scheduler, const NodeHello *hello, struct error *err)
{
    uint32_t index = node_index(scheduler, hello->name);
    enum drain drain = DRAIN_NONE;
    if (index < scheduler->core.node_count) {
        struct node_state *node = &scheduler->nodes[index];
        bool is_same = node->hello->instance == hello->instance;
        if (!is_same && scheduler->core.nodes[index].state == NODE_UP)
            return error_set(err, STATUS_INVALID,
                             "the cluster already has a node named %s, at %s; give this one another --name",
                             format_quoted(hello->name).string, node->hello->host);

        link_cut(&node->link, STATUS_BROKEN, "it has connected again");
        if (!is_same) {
            take_finished_commands(scheduler, index, hello);
            scheduler_decide(scheduler, (struct event){EVENT_NODE_LOST, .node = index});
        }
        drain =
            scheduler->core.nodes[index].state == NODE_LOST ? DRAIN_NONE : scheduler->core.nodes[index].drain;
    }

    NodeHello stored = *hello;
    stored.n_actors = stored.n_finished = 0;
    return store_write_node(scheduler->store, hello->name, &stored, (int)drain, err) == STATUS_OK
               ? STATUS_OK
               : STATUS_BROKEN;
}

static void join(struct link *link, const NodeHello *hello)
{
    struct scheduler *scheduler = link->scheduler;
    struct error err = {"a node says hello first"};
    enum status status = hello ? replace_old_agent(scheduler, hello, &err) : STATUS_INVALID;
    if (status != STATUS_OK) {
        link_cut(&link, status, err.message);
        return;
    }

    struct text labels = {0};
    struct event joined = node_adopt_hello(scheduler, hello, &labels);
    link->state = LINK_ATTACHED;
    link->node = joined.node;
    scheduler->nodes[link->node].link = link;
    node_acknowledge(scheduler, link->node);
    scheduler_log(scheduler, "node %s is here, at %s", hello->name, hello->host);

    scheduler_decide(scheduler, joined);
    reconcile(scheduler, link->node, hello);
    text_free(&labels);
}

static void take_end(struct scheduler *scheduler, const struct core_worker *placed, const ActorEnd *end)
{
    struct job *job = job_find(scheduler, placed->job->id);
    struct worker *worker = worker_find(scheduler, job->id, placed->id);
    const char *failure = *end->fault ? worker->failure : NULL;
    failure_note_end(job, worker, end);
    if (*end->fault && placed->state != WORKER_STOPPING && !scheduler->private_results)
        job_note(scheduler, job, placed->rank, end->fault);

    /* Once a node has met the requirements, a failure to do so is the fault of the node that has it. */
    if (end->has_unmet_requirements && !job->pins && placed->state != WORKER_STOPPING) {
        char *why = string_format("rank %u %s", placed->rank, end->fault);
        scheduler_decide(scheduler, (struct event){EVENT_JOB_REFUSED, .job = job->id, .text = why});
        free(why);
    }

    char *fault = failure ? string_format("%s: %s", end->fault, failure) : string_copy(end->fault);
    scheduler_decide(scheduler,
                     (struct event){EVENT_WORKER_ENDED, .job = job->id, .worker = placed->id, .text = fault,
                                    .owes_files = end->owes_files, .owes_checkpoint = end->owes_checkpoint,
                                    .has_error = failure || (*end->fault && end->has_not_started),
                                    .number = end->exit_code});
    free(fault);
}

static void take_worker_report(struct scheduler *scheduler, const struct core_worker *placed,
                               const NodeReport *report)
{
    struct job *job = job_find(scheduler, placed->job->id);
    struct event event = {EVENT_WORKER_STARTED, .job = job->id, .worker = placed->id};
    if (report->kind_case == NODE_REPORT__KIND_OUTPUT) {
        const Output *output = report->output;
        failure_note_output(worker_find(scheduler, job->id, placed->id), output);
        job_log(scheduler, job, journal_of_rank(placed->rank, output->is_stderr),
                (struct log_entry){output->text.data, output->text.len, output->time});
    } else if (report->kind_case == NODE_REPORT__KIND_START) {
        struct worker *worker = worker_find(scheduler, job->id, placed->id);
        worker->pid = worker->pid ? worker->pid : report->start->pid; /* a program's own says more */
        job->port = report->start->port;
        if (!job->pins && *report->start->pins)
            job->pins = string_copy(report->start->pins);
        scheduler_decide(scheduler, event);
    } else if (report->kind_case == NODE_REPORT__KIND_END && report->end->has_finished) {
        take_finish(scheduler, report->actor, report->end->owes_files);
    } else if (report->kind_case == NODE_REPORT__KIND_END) {
        take_end(scheduler, placed, report->end);
    } else if (report->kind_case == NODE_REPORT__KIND_EXIT) {
        if (*report->exit->unreturned)
            scheduler_decide(scheduler, (struct event){EVENT_JOB_WRITE_FAILED, .job = job->id,
                                                       .text = report->exit->unreturned});
        event.kind = EVENT_WORKER_EXITED;
        event.text = "";
        scheduler_decide(scheduler, event);
    }
}

static void take_report(void *context, const void *message)
{
    struct link *link = context;
    struct scheduler *scheduler = link->scheduler;
    const NodeReport *report = message;
    if (link->state == LINK_NEW) {
        join(link, report->kind_case == NODE_REPORT__KIND_HELLO ? report->hello : NULL);
        return;
    }

    struct node_state *node = &scheduler->nodes[link->node];
    if (report->number == 0)
        node_time_heartbeat(node, link, node->hello->heartbeat_ms);
    scheduler_decide(scheduler, (struct event){EVENT_NODE_HEARD, .node = link->node});
    if (report->number > node->acknowledged) {
        node->acknowledged = report->number;
        const struct core_worker *placed = placed_on(scheduler, link->node, report->actor);
        if (placed)
            take_worker_report(scheduler, placed, report);
        else if (report->kind_case == NODE_REPORT__KIND_IS_LEAVING)
            node_drain(scheduler, link->node, DRAIN_SHUTDOWN, &(struct error){0});
    }
    node_acknowledge(scheduler, link->node);
}

/* A private scheduler does not wait for a node to come back. */
static void detach(void *context, enum status status, const char *why)
{
    (void)status, (void)why;
    struct link *link = context;
    struct scheduler *scheduler = link->scheduler;
    if (link->state == LINK_ATTACHED) {
        scheduler->nodes[link->node].link = NULL;
        bool is_gone = scheduler->private_results ||
                       (scheduler->core.nodes[link->node].drain == DRAIN_SHUTDOWN && !scheduler->is_closing);
        if (is_gone || !scheduler->is_closing)
            scheduler_decide(scheduler, (struct event){is_gone ? EVENT_NODE_LOST : EVENT_NODE_DISCONNECTED,
                                                       .node = link->node});
    }
    free(link);
}

void accept_node(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    struct link *link = memory_new(1, sizeof *link);
    *link = (struct link){context, .stream = stream};
    stream_handle(stream, &(struct stream_handler){.message = take_report, .closed = detach}, link);
}
