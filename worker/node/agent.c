#include "worker/node/agent.h"

#include "base/signals.h"
#include "rpc/proto/message.h"
#include "worker/node/tenant.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    HEARTBEAT_MS = 1000,
    BEATS_PER_SWEEP = 600,
    LODGING_IDLE_MS = 60 * 60 * 1000,
    FIRST_PATIENCE_MS = 60000, /* for a scheduler that is being started beside us */
    HANDOVER_MS = 120000,
    GRACE_MS = 5000,
};

struct service {
    struct agent agent;
    uint64_t instance, beats;
    struct timer heart, handover;
    int signals;
    bool is_up;
    uint64_t leave_number, acknowledged; /* the first is 0 until we have said that we are leaving */
    enum status status;
    struct error *err;
};

#define SAY(service, ...) ((service)->agent.settings->work ? (void)fprintf(stderr, __VA_ARGS__) : (void)0)

static bool is_done(void *context)
{
    const struct service *service = context;
    const struct agent *agent = &service->agent;
    for (const struct tenant *tenant = agent->tenants; tenant; tenant = tenant->next)
        if (tenant->child || agent->line)
            return false;
    return !agent->line || (service->leave_number && service->acknowledged >= service->leave_number);
}

/* The scheduler learns of it as of a node that is lost. */
static void close_down(struct service *service, int64_t grace_ms)
{
    line_close(service->agent.line);
    service->agent.line = NULL;
    for (struct tenant *tenant = service->agent.tenants; tenant; tenant = tenant->next)
        tenant_stop(tenant, grace_ms);
}

static void end_handover(void *context)
{
    close_down(context, GRACE_MS);
}

static void leave(struct service *service)
{
    struct agent *agent = &service->agent;
    if (!agent->settings->work || !agent->line || service->leave_number) {
        close_down(service, 0);
    } else if (!line_is_up(agent->line)) {
        close_down(service, GRACE_MS);
    } else {
        struct text packed = {0};
        NodeReport report = NODE_REPORT__INIT;
        report.kind_case = NODE_REPORT__KIND_IS_LEAVING;
        report.is_leaving = true;
        message_pack(&report, &packed);
        service->leave_number = line_send(agent->line, &packed);
        timer_start(agent->client.loop, &service->handover, HANDOVER_MS, end_handover, service);
        SAY(service, "leaving once the workers have handed over; a second signal kills them\n");
    }
}

static void take_signals(void *context)
{
    struct service *service = context;
    for (int caught; (caught = signals_next(service->signals, NULL));) {
        if (caught == SIGCHLD)
            tenants_bury(&service->agent);
        else
            leave(service);
    }
}

static void take_order(void *context, const void *message)
{
    struct service *service = context;
    struct agent *agent = &service->agent;
    const NodeOrder *order = message;
    if (!service->is_up)
        SAY(service, "node %s has joined the cluster at %s\n", agent->settings->name,
            agent->settings->contact.address);
    service->is_up = true;

    if (order->kind_case == NODE_ORDER__KIND_SPAWN && !tenant_find(agent, order->spawn->actor)) {
        tenant_arrive(agent, order->spawn);
    } else if (order->kind_case == NODE_ORDER__KIND_STOP) {
        tenants_bury(agent); /* one that has already exited did not do so on this order */
        struct tenant *tenant = tenant_find(agent, order->stop->actor);
        if (tenant)
            tenant_stop(tenant, order->stop->grace_ms);
    } else if (order->acknowledged > service->acknowledged) {
        service->acknowledged = order->acknowledged;
        line_acknowledge(agent->line, order->acknowledged);
        tenants_forget(agent, order->acknowledged);
        tenants_advance(agent);
    }
}

static void greet(void *context, struct stream *stream)
{
    const struct service *service = context;
    const struct agent_settings *settings = service->agent.settings;
    NodeHello hello = NODE_HELLO__INIT;
    hello.name = (char *)settings->name;
    hello.host = (char *)settings->host;
    hello.cpus = settings->cpus;
    hello.gpus = (uint32_t)settings->gpus.count;
    hello.labels = settings->labels.items;
    hello.n_labels = settings->labels.count;
    hello.instance = service->instance;
    for (size_t i = 0; i < settings->gpus.count; i++)
        hello.has_mig |= strncmp(settings->gpus.items[i].entry, "MIG-", 4) == 0;
    for (const struct tenant *tenant = service->agent.tenants; tenant; tenant = tenant->next)
        *APPEND(hello.actors, hello.n_actors) = tenant->order->actor;

    NodeReport report = NODE_REPORT__INIT;
    report.kind_case = NODE_REPORT__KIND_HELLO;
    report.hello = &hello;
    stream_send(stream, &report);
    free(hello.actors);
}

static void note_break(void *context, const char *why)
{
    struct service *service = context;
    service->is_up = false;
    SAY(service, "lost the scheduler (%s); the workers go on, and wait for it\n", why);
    tenants_advance(&service->agent);

    bool has_workers = false;
    for (const struct tenant *tenant = service->agent.tenants; tenant; tenant = tenant->next)
        has_workers |= tenant->child != NULL;
    if (service->leave_number && !has_workers) /* there is nothing to hand over */
        timer_start(service->agent.client.loop, &service->handover, 0, end_handover, service);
}

/* Whoever started a private scheduler reports its end. */
static void lose_line(void *context, enum status status, const char *why)
{
    struct service *service = context;
    const struct agent_settings *settings = service->agent.settings;
    if (status == STATUS_BROKEN)
        contact_explain(&settings->contact, why, service->err);
    else
        error_format(service->err, "the scheduler refused this node: %s", why);
    service->status = settings->work ? STATUS_FAILED : STATUS_OK;
    close_down(service, 0);
}

static void beat(void *context)
{
    struct service *service = context;
    struct agent *agent = &service->agent;
    if (agent->line)
        line_try(agent->line, &(NodeReport)NODE_REPORT__INIT);
    tenants_advance(agent);
    if (service->beats++ % BEATS_PER_SWEEP == 0)
        tenants_sweep(agent, LODGING_IDLE_MS);
    timer_start(agent->client.loop, &service->heart, HEARTBEAT_MS, beat, service);
}

static void serve(struct service *service)
{
    struct agent *agent = &service->agent;
    bool is_private = !agent->settings->work;
    struct line_settings settings = {"Node",
                                     is_private ? 0 : FIRST_PATIENCE_MS,
                                     is_private ? 0 : INT64_MAX,
                                     greet,
                                     take_order,
                                     note_break,
                                     lose_line,
                                     service};
    agent->line = line_open(agent->client.loop, &agent->client.contact, &settings);
    beat(service);
    loop_await(agent->client.loop, is_done, service, LOOP_FOR_EVER);

    line_close(agent->line);
    if (agent->fetch)
        stream_abandon(agent->fetch);
}

/* The mark keeps a client from uploading the folder. What jobs an earlier agent left is of no more use. */
static enum status open_work(struct agent *agent, struct error *err)
{
    const char *work = agent->settings->work;
    char *jobs = path_join(work, "jobs"), *mark = path_join(work, "troupe-node");
    agent->cache = path_join(work, "cache");
    enum status status = folder_create(work, err);
    if (status == STATUS_OK)
        status = folder_lock(work, "node", &(int){0}, err); /* until we exit */
    if (status == STATUS_OK && !path_exists(mark) && (path_exists(jobs) || path_exists(agent->cache)))
        status = error_set(err, STATUS_INVALID, "--work: %s has a jobs or cache folder that is not a node's",
                           work);
    if (status == STATUS_OK && !path_exists(mark))
        status = file_create(mark, "1\n", 2, false, err);
    if (status == STATUS_OK)
        path_remove(jobs);
    free(mark);
    free(jobs);
    return status;
}

enum status agent_serve(const struct agent_settings *settings, struct error *err)
{
    struct service service = {
        .agent = {settings, .client.contact = settings->contact}, .instance = random_identity(), .err = err};
    struct agent *agent = &service.agent;
    enum status status = settings->work ? open_work(agent, err) : STATUS_OK;
    if (status == STATUS_OK)
        status = signals_catch(true, &service.signals, err);
    if (status == STATUS_OK)
        status = loop_create(&agent->client.loop, err);
    if (status == STATUS_OK)
        status = watch_start(agent->client.loop, service.signals, take_signals, &service, NULL, err);
    if (status == STATUS_OK)
        serve(&service);

    process_kill_descendants();
    tenants_free(agent);
    client_close(&agent->client);
    free(agent->cache);
    return status == STATUS_OK ? service.status : status;
}
