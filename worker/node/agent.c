/* The node agent's main loop: its stream to the scheduler, the orders that come on it, signals and shutdown.
 */
#include "worker/node/agent.h"

#include "base/clock.h"
#include "base/signals.h"
#include "rpc/proto/message.h"
#include "worker/node/housekeeping.h"
#include "worker/node/worker_handle.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum {
    HEARTBEAT_MS = 1000,
    DIR_IDLE_MS = 60 * 60 * 1000,
    FIRST_CONNECT_TIMEOUT_MS = 60000, /* for a scheduler that is being started beside us */
    HANDOVER_TIMEOUT_MS = 120000,
    PRIVATE_RECONNECT_MS = 60000, /* a private scheduler never restarts, so this is only for the network */
    CANCELLATION_MS = 1000,       /* for a private scheduler to act on a signal that it may have got too */
};

struct service {
    struct agent agent;
    struct work_folder work;
    struct housekeeping housekeeping;
    uint64_t instance;
    struct timer heartbeat, handover, departure;
    int signals;
    int warning_signal; /* a batch system's signal, which commands get in place of SIGTERM */
    bool is_up, has_shut_down;
    uint64_t leave_report, acknowledged; /* the first is 0 until we report that we are leaving */
    enum status status;
    struct error *err;
};

#define LOG(service, ...) \
    ((service)->agent.settings->is_private ? (void)0 : (void)fprintf(stderr, __VA_ARGS__))

/* Without the scheduler there is nothing to hand over, and files that cannot be written back stay on disk. */
static bool is_done(void *context)
{
    const struct service *service = context;
    const struct agent *agent = &service->agent;
    bool has_no_scheduler =
        !agent->scheduler || (service->leave_report && !reliable_stream_is_up(agent->scheduler));
    for (const struct worker_handle *worker = agent->workers; worker; worker = worker->next)
        if (worker->child || !has_no_scheduler)
            return false;
    return has_no_scheduler || (service->leave_report && service->acknowledged >= service->leave_report);
}

/* Stops at once, with no handover. To the scheduler this looks like a lost node. */
static void shut_down(struct service *service, bool has_grace)
{
    reliable_stream_close(service->agent.scheduler);
    service->agent.scheduler = NULL;
    service->has_shut_down = true;
    for (struct worker_handle *worker = service->agent.workers; worker; worker = worker->next)
        worker_handle_stop(worker, service->warning_signal, has_grace ? worker->order->stop_timeout_ms : 0);
}

/* The handover's time is up, but we still wait for a worker that is saving its work or writing it back. Those
 * steps have timeouts of their own. */
static void end_handover(void *context)
{
    struct service *service = context;
    const struct agent *agent = &service->agent;
    bool is_saving = false;
    for (const struct worker_handle *worker = agent->workers; worker; worker = worker->next)
        is_saving |= worker->state == WORKER_EXITING || (worker->child && worker->child->told_to_stop);
    if (is_saving && agent->scheduler && reliable_stream_is_up(agent->scheduler))
        timer_start(agent->loop, &service->handover, HEARTBEAT_MS, end_handover, service);
    else
        shut_down(service, true);
}

static void leave(void *context)
{
    struct service *service = context;
    struct agent *agent = &service->agent;
    if (contact_is_private(&agent->settings->contact) || !agent->scheduler || service->leave_report) {
        shut_down(service, false);
    } else if (!reliable_stream_is_up(agent->scheduler)) {
        shut_down(service, true);
    } else {
        struct text packed = {0};
        NodeReport report = NODE_REPORT__INIT;
        report.kind_case = NODE_REPORT__KIND_IS_LEAVING;
        report.is_leaving = true;
        message_pack(&report, &packed);
        service->leave_report = reliable_stream_send(agent->scheduler, &packed);
        timer_start(agent->loop, &service->handover, HANDOVER_TIMEOUT_MS, end_handover, service);
        LOG(service, "leaving once the workers have handed over; a second signal kills them\n");
    }
}

/* On a cluster, SIGUSR1 warns that this node's time is nearly up, and the SIGTERM that follows does not count
 * as a second signal. SIGUSR2, and SIGUSR1 under `troupe run`, are forwarded to the commands, which may go
 * on. */
static void take_signal(struct service *service, int caught)
{
    struct agent *agent = &service->agent;
    bool is_warning = caught == SIGUSR1 && !agent->settings->is_private;
    if (caught == SIGUSR2 || (caught == SIGUSR1 && !is_warning)) {
        for (const struct worker_handle *worker = agent->workers; worker; worker = worker->next)
            if (worker->child)
                child_signal(worker->child, caught);
    } else if (!service->leave_report || !(is_warning || (service->warning_signal && caught == SIGTERM))) {
        service->warning_signal = is_warning ? caught : 0;
        leave(service);
    }
}

/* Slurm signals all the nodes of a `troupe run` at once, and it is for the first to stop the job. A node
 * leaves only if that has not happened. */
static void take_signal_in_allocation(struct service *service, int caught)
{
    if (caught == SIGUSR2)
        take_signal(service, caught);
    else if (caught != SIGUSR1 && !service->leave_report)
        timer_start(service->agent.loop, &service->departure, CANCELLATION_MS, leave, service);
}

static void take_signals(void *context)
{
    struct service *service = context;
    const struct agent_settings *settings = service->agent.settings;
    bool is_in_allocation = settings->is_private && !contact_is_private(&settings->contact);
    for (int caught; (caught = signals_next(service->signals, NULL));) {
        worker_handles_reap(&service->agent);
        if (caught != SIGCHLD && caught != SIGURG)
            (is_in_allocation ? take_signal_in_allocation : take_signal)(service, caught);
    }
}

static void take_dir_events(void *context)
{
    struct agent *agent = context;
    eventfd_read(agent->dir_settings.event_fd, &(eventfd_t){0});
    worker_handles_advance(agent);
}

/* By now the scheduler has stored the finished workers that our hello listed. */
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
        LOG(service, "node %s has joined the cluster at %s\n", agent->settings->name,
            agent->settings->contact.address);
        forget_finished(&service->work);
        worker_handles_advance(agent);
    }
    service->is_up = true;

    if (order->kind_case == NODE_ORDER__KIND_SPAWN && !worker_handle_find(agent, order->spawn->actor)) {
        worker_handle_spawn(agent, order->spawn);
    } else if (order->kind_case == NODE_ORDER__KIND_STOP) {
        worker_handles_reap(agent); /* one that has already exited did not do so on this order */
        struct worker_handle *worker = worker_handle_find(agent, order->stop->actor);
        int signal = order->stop->signal ? order->stop->signal : service->warning_signal;
        if (worker)
            worker_handle_stop(worker, order->stop->is_quiet ? CHILD_NO_SIGNAL : signal,
                               order->stop->grace_ms);
    } else if (order->acknowledged > service->acknowledged) {
        service->acknowledged = order->acknowledged;
        reliable_stream_acknowledge(agent->scheduler, order->acknowledged);
        worker_handles_forget(agent, order->acknowledged);
        worker_handles_advance(agent);
    }
}

static void send_hello(void *context, struct stream *stream)
{
    const struct service *service = context;
    const struct agent_settings *settings = service->agent.settings;
    NodeHello hello = NODE_HELLO__INIT;
    hello.name = (char *)settings->name;
    hello.host = (char *)settings->host;
    hello.cpus = settings->cpus;
    hello.memory = settings->memory;
    hello.isolates_owners = settings->first_uid != 0;
    hello.gpus = (uint32_t)settings->gpus.count;
    hello.labels = settings->labels.items;
    hello.n_labels = settings->labels.count;
    hello.heartbeat_ms = HEARTBEAT_MS;
    hello.instance = service->instance;
    hello.finished = service->work.finished;
    hello.n_finished = service->work.finished_count;
    for (size_t i = 0; i < settings->gpus.count; i++)
        hello.has_mig |= strncmp(settings->gpus.items[i].entry, "MIG-", 4) == 0;
    for (const struct worker_handle *worker = service->agent.workers; worker; worker = worker->next)
        *APPEND(hello.actors, hello.n_actors) = worker->order->actor;

    NodeReport report = NODE_REPORT__INIT;
    report.kind_case = NODE_REPORT__KIND_HELLO;
    report.hello = &hello;
    stream_send(stream, &report);
    free(hello.actors);
}

static void note_disconnect(void *context, const char *why)
{
    struct service *service = context;
    service->is_up = false;
    LOG(service, "lost the scheduler (%s); the workers go on, and wait for it\n", why);
    worker_handles_advance(&service->agent);
}

/* A private scheduler's end is no error here, because `troupe run` reports it. */
static void lose_scheduler(void *context, enum status status, const char *why)
{
    struct service *service = context;
    const struct agent_settings *settings = service->agent.settings;
    if (status == STATUS_BROKEN)
        contact_explain(&settings->contact, why, service->err);
    else
        error_format(service->err, "the scheduler refused this node: %s", why);
    bool was_dismissed = settings->is_private && status == STATUS_INTERRUPTED;
    if (!contact_is_private(&settings->contact) && !was_dismissed)
        service->status = status == STATUS_BROKEN ? STATUS_BROKEN : STATUS_FAILED;
    shut_down(service, false);
}

static void send_heartbeat(void *context)
{
    struct service *service = context;
    struct agent *agent = &service->agent;
    if (agent->scheduler)
        reliable_stream_try(agent->scheduler, &(NodeReport)NODE_REPORT__INIT);
    worker_handles_advance(agent);
    worker_handles_remove_idle_dirs(agent, DIR_IDLE_MS);
    timer_start(agent->loop, &service->heartbeat, HEARTBEAT_MS, send_heartbeat, service);
}

static bool is_ready_to_join(void *context)
{
    const struct service *service = context;
    return service->housekeeping.were_tried || service->has_shut_down;
}

static void serve(struct service *service)
{
    struct agent *agent = &service->agent;
    bool is_private = agent->settings->is_private;
    if (!is_private) /* our hello restarts jobs, which must find their last files */
        loop_await(agent->loop, is_ready_to_join, service, clock_milliseconds() + FIRST_CONNECT_TIMEOUT_MS);
    if (service->has_shut_down)
        return;

    int64_t private_ms = contact_is_private(&agent->settings->contact) ? 0 : PRIVATE_RECONNECT_MS;
    struct reliable_stream_settings settings = {"Node",
                                                is_private ? private_ms : FIRST_CONNECT_TIMEOUT_MS,
                                                is_private ? private_ms : INT64_MAX,
                                                send_hello,
                                                take_order,
                                                note_disconnect,
                                                lose_scheduler,
                                                service,
                                                .never_restarts = is_private};
    agent->scheduler = reliable_stream_open(agent->loop, &agent->settings->contact, &settings);
    send_heartbeat(service);
    loop_await(agent->loop, is_done, service, LOOP_FOR_EVER);
    reliable_stream_close(agent->scheduler);
}

static enum status open_work(struct service *service, struct error *err)
{
    struct agent *agent = &service->agent;
    const struct agent_settings *settings = agent->settings;
    agent->dir_settings = (struct dir_settings){&service->work, &settings->contact, settings->name,
                                                eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    enum status status = work_folder_open(&service->work, settings->work, &settings->contact, err);
    if (status == STATUS_OK)
        status = watch_start(agent->loop, agent->dir_settings.event_fd, take_dir_events, agent, NULL, err);
    return status == STATUS_OK ? housekeeping_start(&service->housekeeping, &agent->dir_settings, err)
                               : status;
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
    housekeeping_stop(&service.housekeeping);
    worker_handles_free(agent);
    memory_monitor_stop(&agent->memory_monitor);
    loop_destroy(agent->loop);
    work_folder_close(&service.work);
    return status == STATUS_OK ? service.status : status;
}
