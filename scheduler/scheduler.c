#include "scheduler/scheduler.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/network.h"
#include "base/signals.h"
#include "rpc/client/cluster_file.h"
#include "rpc/proto/message.h"
#include "rpc/transport/server.h"
#include "scheduler/dispatch/actor_orders.h"
#include "scheduler/driver/decide.h"
#include "scheduler/driver/persistence.h"
#include "scheduler/service/hosting.h"
#include "scheduler/service/leases.h"
#include "scheduler/service/retention.h"
#include "scheduler/service/routes.h"
#include "scheduler/state/job.h"
#include "scheduler/state/node.h"
#include "scheduler/state/owner.h"
#include "scheduler/state/token.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TICK_MS = 100, SWEEP_MS = 10 * 60 * 1000 };

struct service {
    struct scheduler scheduler;
    struct server *server;
    struct server *for_nodes; /* a private scheduler's second, if it has nodes on other machines */
    int64_t had_nodes_at;     /* when its job last had enough of those */
    struct timer ticker;
    int signals;
    struct hosting *hosting; /* NULL unless it serves its parent */
    pid_t program;           /* as in the settings */
};

static void cancel_for_room(struct scheduler *scheduler, const struct core_job *job, const char *what)
{
    struct text why = {0};
    text_printf(&why, "%s: ", what);
    core_explain(&scheduler->core, job, &why);
    scheduler_decide(scheduler, (struct event){EVENT_JOB_CANCELLED, .job = job->id, .text = why.data});
    text_free(&why);
}

/* No new node joins a private scheduler, though one that was cut off may come back. */
static void cancel_if_short_of_nodes(struct service *service)
{
    struct scheduler *scheduler = &service->scheduler;
    const struct core_job *job = core_job(&scheduler->core, scheduler->core.first_job);
    if (!job || job->is_stopping || !core_job_needs_more_nodes(job)) {
        service->had_nodes_at = scheduler->now;
    } else if (scheduler->now - service->had_nodes_at > job->demand.timeout_ms) {
        cancel_for_room(scheduler, job, "there are too few nodes");
    }
}

static void serve_program(struct service *service)
{
    struct scheduler *scheduler = &service->scheduler;
    const struct core *core = &scheduler->core;
    if (getppid() != service->program)
        loop_stop(scheduler->loop);
    if (core->node_count == 0 || core->nodes[0].state == NODE_SILENT)
        return;

    for (uint32_t id = core->first_job; id < scheduler->job_capacity; id++) {
        const struct core_job *job = core_job(core, id);
        if (job && !job->is_stopping && core_job_needs_more_nodes(job))
            cancel_for_room(scheduler, job, "the program's own cluster is too small");
    }
}

/* The core's clock counts ticks, not time. While the scheduler is stalled or suspended it hears
 * nobody, and that must not pass for their silence. */
static void tick(void *context)
{
    struct service *service = context;
    struct scheduler *scheduler = &service->scheduler;
    if (scheduler->uploads && scheduler->now % SWEEP_MS == 0) {
        retention_sweep(scheduler);
        owners_store_usage(scheduler);
    }
    scheduler->now += TICK_MS;
    leases_tick(scheduler);
    if (service->hosting)
        hosting_tick(service->hosting);
    if (service->for_nodes)
        cancel_if_short_of_nodes(service);
    if (service->program)
        serve_program(service);
    scheduler_tick(scheduler);
    timer_start(scheduler->loop, &service->ticker, TICK_MS, tick, service);
}

/* `troupe run` passes this signal on to us once its command trains. */
static void request_checkpoint(struct scheduler *scheduler)
{
    const struct core_job *job = core_job(&scheduler->core, scheduler->core.first_job);
    for (size_t i = 0; job && i < job->worker_count; i++)
        if (job->workers[i]->has_entered && worker_takes_stop_order(job->workers[i]))
            order_program_signal(scheduler, job->workers[i], SIGUSR1);
}

static void take_signal(void *context)
{
    struct service *service = context;
    struct scheduler *scheduler = &service->scheduler;
    int caught = signals_next(service->signals, NULL);
    if (caught == SIGUSR1 && scheduler->private_results && !service->hosting)
        request_checkpoint(scheduler);
    /* Batch systems warn with SIGUSR1 and SIGUSR2, so that jobs save their work. Ours is always saved. */
    if (!caught || caught == SIGUSR1 || caught == SIGUSR2)
        return;

    if (service->hosting) {
        hosting_interrupt(service->hosting);
        return;
    }
    for (uint32_t job = 0; scheduler->private_results && job < scheduler->job_capacity; job++)
        scheduler_decide(scheduler,
                         (struct event){EVENT_JOB_CANCELLED, .job = job, .text = "`troupe run` was killed"});
    loop_stop(scheduler->loop);
}

static enum status open_loop(struct service *service, struct error *err)
{
    enum status status = signals_catch(SIGNALS_OF_SERVICE, &service->signals, err);
    if (status == STATUS_OK)
        status = loop_create(&service->scheduler.loop, err);
    if (status == STATUS_OK)
        status = io_pool_create(service->scheduler.loop, &service->scheduler.io.pool, err);
    return status == STATUS_OK
               ? watch_start(service->scheduler.loop, service->signals, take_signal, service, NULL, err)
               : status;
}

static void log_mismatch(void *context, const char *peer, const char *why)
{
    scheduler_log(context, "refused %s: %s", peer, why);
}

static enum status listen_on(struct service *service, const struct contact *contact, struct server **out,
                             struct error *err)
{
    struct scheduler *scheduler = &service->scheduler;
    enum status status = server_create(scheduler->loop, contact, scheduler->identity.scheduler.key,
                                       &scheduler__descriptor, scheduler_routes, scheduler, out, err);
    if (status == STATUS_OK) {
        server_check_tokens(*out, &token_checker);
        server_report_mismatches(*out, log_mismatch);
    }
    return status;
}

static bool has_no_calls(void *server)
{
    return !server_has_calls(server);
}

/* They would take a connection that only broke for a fault of the network, and wait. */
static void dismiss_nodes(struct service *service)
{
    struct scheduler *scheduler = &service->scheduler;
    for (size_t i = 0; i < scheduler->core.node_count; i++)
        link_cut(&scheduler->nodes[i].link, STATUS_INTERRUPTED, "the run is over");
    loop_await(scheduler->loop, has_no_calls, service->for_nodes, clock_milliseconds() + TICK_MS);
}

static void free_state(struct scheduler *scheduler)
{
    for (size_t id = 0; id < scheduler->job_capacity; id++)
        if (scheduler->jobs[id])
            job_destroy(scheduler, scheduler->jobs[id]);
    for (size_t i = 0; i < scheduler->core.node_count; i++) {
        message_free(scheduler->nodes[i].hello);
        message_free(scheduler->nodes[i].outage);
    }
    for (size_t i = 0; i < scheduler->owner_count; i++)
        message_free(scheduler->owners[i]);
    core_free(&scheduler->core);
    store_close(scheduler->store);

    void *parts[] = {scheduler->jobs,           scheduler->nodes,
                     scheduler->owners,         scheduler->leases,
                     scheduler->releases,       scheduler->timed.items,
                     scheduler->unstored.items, scheduler->failed_writes.items,
                     scheduler->job_folders,    scheduler->uploads};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        free(parts[i]);
}

/* Serves if `status` allows, then closes everything. */
static enum status serve(struct service *service, enum status status, struct error *err)
{
    struct scheduler *scheduler = &service->scheduler;
    if (status == STATUS_OK) {
        tick(service);
        if (service->hosting)
            status = hosting_await_end(service->hosting, err);
        else
            loop_run(scheduler->loop);
        timer_stop(scheduler->loop, &service->ticker);
        io_pool_flush(scheduler->io.pool); /* so that a write that is under way gets its answer */
        owners_store_usage(scheduler);
    }

    scheduler->is_closing = true;
    if (service->for_nodes)
        dismiss_nodes(service);
    server_close(service->for_nodes);
    server_destroy(service->server);
    server_destroy(service->for_nodes);
    io_pool_destroy(scheduler->io.pool);
    loop_destroy(scheduler->loop);
    free_state(scheduler);
    return status;
}

static enum status listen_privately(struct service *service, const struct contact *contact, struct error *err)
{
    service->scheduler.identity.contact = *contact;
    enum status status = store_open(NULL, &service->scheduler.store, err);
    if (status == STATUS_OK)
        status = encryption_load_key(NULL, &service->scheduler.key, err);
    if (status == STATUS_OK)
        status = owners_restore(&service->scheduler, err);
    if (status == STATUS_OK)
        status = open_loop(service, err);
    return status == STATUS_OK ? listen_on(service, contact, &service->server, err) : status;
}

static enum status listen_for_nodes(struct service *service, const struct private_settings *settings,
                                    struct error *err)
{
    struct identity *identity = &service->scheduler.identity;
    struct contact contact = identity->contact;
    enum status status = credentials_create(&identity->scheduler, err);
    snprintf(contact.certificate, sizeof contact.certificate, "%s", identity->scheduler.certificate);
    contact_set_address(&contact, settings->host, 0);
    if (status == STATUS_OK)
        status = listen_on(service, &contact, &service->for_nodes, err);
    if (status != STATUS_OK)
        return status;

    contact_set_address(&contact, settings->host, server_port(service->for_nodes));
    return cluster_file_write(settings->cluster_file, &contact, err);
}

enum status scheduler_serve_privately(const struct private_settings *settings, struct error *err)
{
    struct service service = {.scheduler.private_results = settings->results};
    enum status status = listen_privately(&service, &settings->contact, err);
    if (status == STATUS_OK && settings->host)
        status = listen_for_nodes(&service, settings, err);
    close(settings->ready_fd);
    return serve(&service, status, err);
}

enum status scheduler_serve_parent(Submission *submission, const char *results,
                                   void (*opened)(const char *results, const char *ticket), struct error *err)
{
    struct service service = {.scheduler = {.private_results = results, .serves_parent = true}};
    struct hosting hosting = {&service.scheduler, .program = getppid()};
    struct attachment attachment;
    service.hosting = &hosting;
    enum status status = contact_create_private(&attachment.contact, err);
    if (status == STATUS_OK)
        status = listen_privately(&service, &attachment.contact, err);
    hosting.server = service.server;
    if (status == STATUS_OK)
        status = hosting_begin(&hosting, submission, &attachment, err);
    else
        message_free(submission);

    if (status == STATUS_OK) {
        char *ticket = ticket_write(&attachment);
        opened(results, ticket);
        free(ticket);
    }
    return serve(&service, status, err);
}

/* The state folder is made private only if it holds nothing but ours. Our folders within it always are. */
static enum status make_folders(const struct scheduler *scheduler, const char *state, struct error *err)
{
    static const char others[] =
        "!(" SCHEDULER_JOBS "|uploads|" STORE_FILE_NAME "*|" CLUSTER_FILE_NAME "*|" ENCRYPTION_KEY_FILE "*)";
    enum status status = folder_create(state, err);
    if (status == STATUS_OK && folder_count(state, others) == 0)
        chmod(state, S_IRWXU);
    if (status == STATUS_OK)
        status = folder_make_private(scheduler->job_folders, err);
    return status == STATUS_OK ? folder_make_private(scheduler->uploads, err) : status;
}

static enum status check_database(const struct scheduler *scheduler, const char *database, struct error *err)
{
    size_t jobs = file_size(database) == 0 ? folder_count(scheduler->job_folders, "+([0-9])") : 0;
    return jobs == 0
               ? STATUS_OK
               : error_set(err, STATUS_INVALID,
                           "%s is missing or empty, but %s has the results of %zu job%s; put it back, "
                           "or move that folder away to start a new cluster, with a new " CLUSTER_FILE_NAME,
                           database, scheduler->job_folders, jobs, jobs == 1 ? "" : "s");
}

static enum status open_state(struct scheduler *scheduler, const char *state, int *lock, struct error *err)
{
    char *database = path_join(state, STORE_FILE_NAME), *key = path_join(state, ENCRYPTION_KEY_FILE);
    scheduler->job_folders = path_join(state, SCHEDULER_JOBS);
    scheduler->uploads = path_join(state, "uploads");
    enum status status = make_folders(scheduler, state, err);
    if (status == STATUS_OK)
        status = folder_lock(state, "scheduler", lock, err);
    if (status == STATUS_OK)
        status = check_database(scheduler, database, err);
    if (status == STATUS_OK)
        status = store_open(database, &scheduler->store, err);
    if (status == STATUS_OK)
        status = identity_load(scheduler->store, &scheduler->identity, err);
    if (status == STATUS_OK) /* so that a copy of the main file alone still has the cluster's secrets */
        status = store_flush_log(scheduler->store, err);
    if (status == STATUS_OK)
        status = encryption_load_key(key, &scheduler->key, err);
    if (status == STATUS_OK)
        status = persistence_restore(scheduler, err);
    for (size_t i = 0; status == STATUS_OK && i < scheduler->owner_count; i++) {
        char *uploads = scheduler_uploads_of(scheduler, scheduler->owners[i]->name);
        receiver_sweep(uploads);
        free(uploads);
    }
    free(key);
    free(database);
    return status;
}

static enum status listen_publicly(struct service *service, const struct scheduler_settings *settings,
                                   struct contact *contact, struct error *err)
{
    struct scheduler *scheduler = &service->scheduler;
    struct text port = {0};
    enum status status = store_read_setting(scheduler->store, "port", &port, err);
    *contact = scheduler->identity.contact;
    snprintf(contact->certificate, sizeof contact->certificate, "%s",
             scheduler->identity.scheduler.certificate);
    contact_set_address(contact, settings->host,
                        settings->port ? settings->port : (int)strtol(text_string(&port), NULL, 10));
    if (status == STATUS_OK)
        status = listen_on(service, contact, &service->server, err);
    if (status == STATUS_OK) {
        text_truncate(&port, 0);
        text_printf(&port, "%d", server_port(service->server));
        status = store_write_setting(scheduler->store, "port", port.data, err);
    }
    if (status == STATUS_OK) {
        const char *loopback = strchr(settings->host, ':') ? "::1" : "127.0.0.1";
        contact_set_address(contact, host_is_any(settings->host) ? loopback : settings->host,
                            server_port(service->server));
        status = settings->opened(settings->context, contact, &scheduler->identity.scheduler, err);
        contact_set_address(contact, settings->advertised_host, server_port(service->server));
    }
    text_free(&port);
    return status;
}

enum status scheduler_serve(const struct scheduler_settings *settings, struct error *err)
{
    struct service service = {.scheduler.dashboard = settings->dashboard, .program = settings->program};
    struct contact contact;
    int lock = -1;
    char *file = path_join(settings->state, CLUSTER_FILE_NAME);
    enum status status = open_state(&service.scheduler, settings->state, &lock, err);
    if (status == STATUS_OK)
        status = open_loop(&service, err);
    if (status == STATUS_OK)
        status = listen_publicly(&service, settings, &contact, err);
    if (status == STATUS_OK)
        status = cluster_file_write(file, &contact, err);
    if (status == STATUS_OK)
        scheduler_log(&service.scheduler, "the scheduler listens at %s; nodes and clients need %s",
                      contact.address, file);

    free(file);
    return serve(&service, status, err); /* the lock lasts until we exit */
}
