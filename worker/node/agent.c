#include "worker/node/agent.h"

#include "base/clock.h"
#include "base/signals.h"
#include "rpc/proto/message.h"
#include "worker/node/leftovers.h"
#include "worker/node/tenant.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum {
    HEARTBEAT_MS = 1000,
    DIR_IDLE_MS = 60 * 60 * 1000,
    FIRST_PATIENCE_MS = 60000, /* for a scheduler that is being started beside us */
    HANDOVER_MS = 120000,
};

struct service {
    struct agent agent;
    struct work_folder work;
    struct leftovers leftovers;
    uint64_t instance;
    struct timer heart, handover;
    int signals;
    int warning; /* the signal for commands in place of SIGTERM, if a batch system has sent us one */
    bool is_up, has_closed_down;
    uint64_t leave_number, acknowledged; /* the first is 0 until we have said that we are leaving */
    enum status status;
    struct error *err;
};

#define SAY(service, ...) \
    ((service)->agent.settings->is_private ? (void)0 : (void)fprintf(stderr, __VA_ARGS__))

/* Without the scheduler there is nothing to hand over, and what cannot be returned is kept. */
static bool is_done(void *context)
{
    const struct service *service = context;
    const struct agent *agent = &service->agent;
    bool is_alone = !agent->line || (service->leave_number && !reliable_stream_is_up(agent->line));
    for (const struct tenant *tenant = agent->tenants; tenant; tenant = tenant->next)
        if (tenant->child || !is_alone)
            return false;
    return is_alone || (service->leave_number && service->acknowledged >= service->leave_number);
}

/* The scheduler learns of it as of a node that is lost. */
static void close_down(struct service *service, bool has_grace)
{
    reliable_stream_close(service->agent.line);
    service->agent.line = NULL;
    service->has_closed_down = true;
    for (struct tenant *tenant = service->agent.tenants; tenant; tenant = tenant->next)
        tenant_stop(tenant, service->warning, has_grace ? tenant->order->stop_timeout_ms : 0);
}

/* A worker that is saving its work, or returning it, is waited for. Each has limits of its own. */
static void end_handover(void *context)
{
    struct service *service = context;
    const struct agent *agent = &service->agent;
    bool is_saving = false;
    for (const struct tenant *tenant = agent->tenants; tenant; tenant = tenant->next)
        is_saving |= tenant->state == TENANT_DEPARTING || (tenant->child && tenant->child->told_to_stop);
    if (is_saving && agent->line && reliable_stream_is_up(agent->line))
        timer_start(agent->loop, &service->handover, HEARTBEAT_MS, end_handover, service);
    else
        close_down(service, true);
}

static void leave(struct service *service)
{
    struct agent *agent = &service->agent;
    if (agent->settings->is_private || !agent->line || service->leave_number) {
        close_down(service, false);
    } else if (!reliable_stream_is_up(agent->line)) {
        close_down(service, true);
    } else {
        struct text packed = {0};
        NodeReport report = NODE_REPORT__INIT;
        report.kind_case = NODE_REPORT__KIND_IS_LEAVING;
        report.is_leaving = true;
        message_pack(&report, &packed);
        service->leave_number = reliable_stream_send(agent->line, &packed);
        timer_start(agent->loop, &service->handover, HANDOVER_MS, end_handover, service);
        SAY(service, "leaving once the workers have handed over; a second signal kills them\n");
    }
}

/* On a cluster, SIGUSR1 warns that this node's time is nearly up, and a SIGTERM that follows is no second
 * signal. Otherwise it is for the commands, and they may go on. */
static void take_signal(struct service *service, int caught)
{
    struct agent *agent = &service->agent;
    bool is_warning = caught == SIGUSR1 && !agent->settings->is_private;
    if (caught == SIGUSR2 || (caught == SIGUSR1 && !is_warning)) {
        for (const struct tenant *tenant = agent->tenants; tenant; tenant = tenant->next)
            if (tenant->child)
                child_signal(tenant->child, caught);
    } else if (!service->leave_number || !(is_warning || (service->warning && caught == SIGTERM))) {
        service->warning = is_warning ? caught : 0;
        leave(service);
    }
}

static void take_signals(void *context)
{
    struct service *service = context;
    for (int caught; (caught = signals_next(service->signals, NULL));) {
        tenants_bury(&service->agent);
        if (caught != SIGCHLD)
            take_signal(service, caught);
    }
}

static void take_news_of_dirs(void *context)
{
    struct agent *agent = context;
    eventfd_read(agent->dir_settings.news, &(eventfd_t){0});
    tenants_advance(agent);
}

/* By now the scheduler has stored what our hello said of them. */
static void forget_finished(struct work_folder *work)
{
    while (work->finished_count > 0) {
        ActorId *id = work->finished[--work->finished_count];
        work_folder_mark_finished(work, id, false);
        message_free(id);
    }
}

static void take_order(void *context, const void *message)
{
    struct service *service = context;
    struct agent *agent = &service->agent;
    const NodeOrder *order = message;
    if (!service->is_up) {
        SAY(service, "node %s has joined the cluster at %s\n", agent->settings->name,
            agent->settings->contact.address);
        forget_finished(&service->work);
        tenants_advance(agent);
    }
    service->is_up = true;

    if (order->kind_case == NODE_ORDER__KIND_SPAWN && !tenant_find(agent, order->spawn->actor)) {
        tenant_arrive(agent, order->spawn);
    } else if (order->kind_case == NODE_ORDER__KIND_STOP) {
        tenants_bury(agent); /* one that has already exited did not do so on this order */
        struct tenant *tenant = tenant_find(agent, order->stop->actor);
        if (tenant)
            tenant_stop(tenant, order->stop->signal ? order->stop->signal : service->warning,
                        order->stop->grace_ms);
    } else if (order->acknowledged > service->acknowledged) {
        service->acknowledged = order->acknowledged;
        reliable_stream_acknowledge(agent->line, order->acknowledged);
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
    hello.finished = service->work.finished;
    hello.n_finished = service->work.finished_count;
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
    service->status = settings->is_private ? STATUS_OK : STATUS_FAILED;
    close_down(service, false);
}

static void beat(void *context)
{
    struct service *service = context;
    struct agent *agent = &service->agent;
    if (agent->line)
        reliable_stream_try(agent->line, &(NodeReport)NODE_REPORT__INIT);
    tenants_advance(agent);
    tenants_sweep(agent, DIR_IDLE_MS);
    timer_start(agent->loop, &service->heart, HEARTBEAT_MS, beat, service);
}

static bool is_ready_to_join(void *context)
{
    const struct service *service = context;
    return service->leftovers.were_tried || service->has_closed_down;
}

static void serve(struct service *service)
{
    struct agent *agent = &service->agent;
    bool is_private = agent->settings->is_private;
    if (!is_private) /* our hello starts jobs again, which should find what they last wrote here */
        loop_await(agent->loop, is_ready_to_join, service, clock_milliseconds() + FIRST_PATIENCE_MS);
    if (service->has_closed_down)
        return;

    struct reliable_stream_settings settings = {"Node",
                                                is_private ? 0 : FIRST_PATIENCE_MS,
                                                is_private ? 0 : INT64_MAX,
                                                greet,
                                                take_order,
                                                note_break,
                                                lose_line,
                                                service};
    agent->line = reliable_stream_open(agent->loop, &agent->settings->contact, &settings);
    beat(service);
    loop_await(agent->loop, is_done, service, LOOP_FOR_EVER);
    reliable_stream_close(agent->line);
}

static enum status open_work(struct service *service, struct error *err)
{
    struct agent *agent = &service->agent;
    const struct agent_settings *settings = agent->settings;
    agent->dir_settings = (struct dir_settings){&service->work, &settings->contact, settings->name,
                                                eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    enum status status = work_folder_open(&service->work, settings->work, &settings->contact, err);
    if (status == STATUS_OK)
        status = watch_start(agent->loop, agent->dir_settings.news, take_news_of_dirs, agent, NULL, err);
    return status == STATUS_OK ? leftovers_start(&service->leftovers, &agent->dir_settings, err) : status;
}

enum status agent_serve(const struct agent_settings *settings, struct error *err)
{
    struct service service = {.agent.settings = settings, .instance = random_identity(), .err = err};
    struct agent *agent = &service.agent;
    enum status status = signals_catch(SIGNALS_OF_PARENT, &service.signals, err);
    if (status == STATUS_OK)
        status = loop_create(&agent->loop, err);
    if (status == STATUS_OK)
        status = watch_start(agent->loop, service.signals, take_signals, &service, NULL, err);
    if (status == STATUS_OK && !settings->is_private)
        status = open_work(&service, err);
    if (status == STATUS_OK)
        serve(&service);

    process_kill_descendants();
    leftovers_stop(&service.leftovers);
    tenants_free(agent);
    loop_destroy(agent->loop);
    work_folder_close(&service.work);
    return status == STATUS_OK ? service.status : status;
}
