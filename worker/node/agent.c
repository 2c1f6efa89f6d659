#include "worker/node/agent.h"

#include "base/process.h"
#include "base/signals.h"
#include "rpc/transport/channel.h"
#include "worker/node/child.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    HEARTBEAT_MS = 1000,
    OUTPUT_BYTES = 64 << 10, /* a pipe's capacity */
    OUTPUT_IN_FLIGHT = 8,    /* messages; past it, a child that prints waits for the scheduler */
};

struct agent {
    const struct agent_settings *settings;
    struct loop *loop;
    struct stream *stream; /* NULL once it has closed */
    struct timer heart;
    int signals;
    struct child *children;
};

static void send_report(struct agent *agent, const NodeReport *report)
{
    if (agent->stream)
        stream_send(agent->stream, report);
}

static void report_exit(struct agent *agent, ActorId *id, const char *fault)
{
    ActorExit exit = ACTOR_EXIT__INIT;
    exit.actor = id;
    exit.fault = (char *)fault;

    NodeReport report = NODE_REPORT__INIT;
    report.kind_case = NODE_REPORT__KIND_EXIT;
    report.exit = &exit;
    send_report(agent, &report);
}

static void forward_output(void *context)
{
    struct child *child = context;
    struct agent *agent = child->owner;
    uint8_t buffer[OUTPUT_BYTES];
    ssize_t length = read(child->output, buffer, sizeof buffer);
    if (length > 0) {
        Output output = OUTPUT__INIT;
        output.actor = &child->id;
        output.text = (ProtobufCBinaryData){(size_t)length, buffer};

        NodeReport report = NODE_REPORT__INIT;
        report.kind_case = NODE_REPORT__KIND_OUTPUT;
        report.output = &output;
        send_report(agent, &report);
    }

    child->output_ended = length == 0;
    if (child->output_ended || !agent->stream || stream_backlog(agent->stream) >= OUTPUT_IN_FLIGHT) {
        watch_stop(child->watch);
        child->watch = NULL;
    }
}

/* One that cannot be watched now is tried again after the next heartbeat. */
static void watch_outputs(void *context)
{
    struct agent *agent = context;
    struct error ignored;
    for (struct child *child = agent->children; child; child = child->next)
        if (!child->watch && !child->output_ended)
            watch_start(agent->loop, child->output, forward_output, child, &child->watch, &ignored);
}

static void spawn(struct agent *agent, const SpawnOrder *order)
{
    struct error err;
    struct child *child = NULL;
    if (child_spawn(agent->loop, agent->settings, order, &child, &err) != STATUS_OK) {
        error_prefix(&err, "did not start");
        report_exit(agent, order->actor, err.message);
        return;
    }

    child->owner = agent;
    child->next = agent->children;
    agent->children = child;
    watch_outputs(agent);
}

static void bury(struct agent *agent, pid_t pid)
{
    struct child **link = &agent->children;
    while (*link && (*link)->pid != pid)
        link = &(*link)->next;
    struct child *child = *link;
    if (!child) { /* an actor's orphan */
        waitpid(pid, NULL, 0);
        return;
    }

    *link = child->next;
    struct phrase fault = child_reap(child);
    if (!agent->children) /* whoever is left slipped out of its actor's group */
        process_kill_descendants();
    forward_output(child);
    report_exit(agent, &child->id, fault.string);
    child_destroy(child);
}

static void bury_the_dead(struct agent *agent)
{
    for (;;) {
        siginfo_t info = {0};
        if (waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid == 0)
            return;
        bury(agent, info.si_pid);
    }
}

static void take_order(void *context, const void *message)
{
    struct agent *agent = context;
    const NodeOrder *order = message;
    if (order->kind_case == NODE_ORDER__KIND_SPAWN)
        spawn(agent, order->spawn);
    if (order->kind_case != NODE_ORDER__KIND_STOP)
        return;

    bury_the_dead(agent); /* one that has already exited did not do so on this order */
    for (struct child *child = agent->children; child; child = child->next)
        if (child->id.job == order->stop->actor->job && child->id.worker == order->stop->actor->worker)
            child_stop(child, order->stop->grace_ms);
}

static void take_signals(void *context)
{
    struct agent *agent = context;
    for (int caught; (caught = signals_next(agent->signals, NULL));) {
        if (caught == SIGCHLD)
            bury_the_dead(agent);
        else
            loop_stop(agent->loop);
    }
}

static void lose_scheduler(void *context, enum status status, const char *why)
{
    (void)status, (void)why; /* whoever started us and the scheduler reports its end */
    struct agent *agent = context;
    agent->stream = NULL;
    loop_stop(agent->loop);
}

static void beat(void *context)
{
    struct agent *agent = context;
    NodeReport report = NODE_REPORT__INIT;
    send_report(agent, &report);
    timer_start(agent->loop, &agent->heart, HEARTBEAT_MS, beat, agent);
}

static void serve(struct agent *agent)
{
    static const struct stream_handler handler = {
        .message = take_order, .drained = watch_outputs, .closed = lose_scheduler};
    struct channel *channel = channel_create(agent->loop, &agent->settings->contact, &scheduler__descriptor);
    agent->stream = channel_call(channel, "Node", &handler, agent);

    NodeHello hello = NODE_HELLO__INIT;
    hello.name = (char *)agent->settings->name;
    hello.host = (char *)agent->settings->host;
    hello.cpus = agent->settings->cpus;
    hello.gpus = (uint32_t)agent->settings->gpus.count;
    NodeReport report = NODE_REPORT__INIT;
    report.kind_case = NODE_REPORT__KIND_HELLO;
    report.hello = &hello;
    send_report(agent, &report);

    beat(agent);
    loop_run(agent->loop);
    channel_destroy(channel);
}

enum status agent_serve(const struct agent_settings *settings, struct error *err)
{
    struct agent agent = {.settings = settings};
    enum status status = signals_catch(true, &agent.signals, err);
    if (status == STATUS_OK)
        status = loop_create(&agent.loop, err);
    if (status == STATUS_OK)
        status = watch_start(agent.loop, agent.signals, take_signals, &agent, NULL, err);
    if (status == STATUS_OK)
        serve(&agent);

    process_kill_descendants();
    for (struct child *child = agent.children, *next; child; child = next) {
        next = child->next;
        child_destroy(child);
    }
    loop_destroy(agent.loop);
    return status;
}
