#include "scheduler/scheduler.h"

#include "base/signals.h"
#include "rpc/proto/message.h"
#include "rpc/transport/server.h"
#include "scheduler/driver.h"

#include <stdlib.h>
#include <unistd.h>

enum { TICK_MS = 100 };

struct service {
    struct scheduler scheduler;
    struct timer ticker;
    int signals;
};

/* The core's clock counts ticks, not time. While the scheduler is stalled or suspended it hears
 * nobody, and that must not pass for their silence. */
static void tick(void *context)
{
    struct service *service = context;
    service->scheduler.now += TICK_MS;
    scheduler_decide(&service->scheduler, (struct event){.kind = EVENT_TICK});
    timer_start(service->scheduler.loop, &service->ticker, TICK_MS, tick, service);
}

static void take_signal(void *context)
{
    struct service *service = context;
    if (!signals_next(service->signals, NULL))
        return;

    for (uint32_t job = 0; job < service->scheduler.job_count; job++)
        scheduler_decide(&service->scheduler,
                         (struct event){EVENT_JOB_CANCELLED, .job = job,
                                        .text = "`troupe run` was killed, or its scheduler got SIGTERM"});
    loop_stop(service->scheduler.loop);
}

static void scheduler_free(struct scheduler *scheduler)
{
    for (struct job *job = scheduler->jobs; job < scheduler->jobs + scheduler->job_count; job++) {
        for (int64_t rank = 0; rank < job->spec->workers; rank++)
            message_free(job->workers[rank].endpoint);
        free(job->workers);
        results_destroy(job->results);
        message_free(job->spec);
    }
    for (size_t i = 0; i < scheduler->node_count; i++)
        free(scheduler->nodes[i].host);
    free(scheduler->jobs);
    free(scheduler->nodes);
    core_free(&scheduler->core);
}

enum status scheduler_serve(const struct scheduler_settings *settings, struct error *err)
{
    static const struct route routes[] = {
        {"Submit", accept_submit}, {"Watch", accept_watch}, {"Cancel", accept_cancel},
        {"Node", accept_node},     {"Actor", accept_actor}, {NULL, NULL},
    };
    struct service service = {.scheduler.results = settings->results};
    struct scheduler *scheduler = &service.scheduler;
    struct server *server = NULL;

    enum status status = signals_catch(false, &service.signals, err);
    if (status == STATUS_OK)
        status = loop_create(&scheduler->loop, err);
    if (status == STATUS_OK)
        status = watch_start(scheduler->loop, service.signals, take_signal, &service, NULL, err);
    if (status == STATUS_OK)
        status = server_create(scheduler->loop, &settings->contact, &scheduler__descriptor, routes, scheduler,
                               &server, err);
    if (status == STATUS_OK) {
        close(settings->ready_fd);
        tick(&service);
        loop_run(scheduler->loop);
    }

    server_destroy(server); /* loses every node, which ends every job */
    loop_destroy(scheduler->loop);
    scheduler_free(scheduler);
    return status;
}
