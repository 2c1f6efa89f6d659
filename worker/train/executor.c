#include "worker/train/executor.h"

#include "base/clock.h"
#include "base/crash_context.h"
#include "base/fault.h"
#include "rpc/job/job.h"
#include "rpc/proto/message.h"
#include "worker/train/facts.h"
#include "worker/train/regroup.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct executor {
    JobSpec *job;
    struct trainer trainer;
    struct station *next; /* from listen to train */
    struct collective
        *handover; /* with leavers; it lasts until the next listen, in case a peer still reads from it */
    Members *roster;
    struct error ending; /* why its latest generation ended */

    pthread_mutex_t lock; /* over the rest, against the other thread */
    StopRequest stop_request;
    uint64_t generation;          /* that it has listened for */
    struct collective *groups[2]; /* of that generation, until they are retired */
    bool is_training;
    int64_t aborted_at;
};

/* The other thread */

/* With the lock held. */
static void obey(struct executor *executor)
{
    executor->trainer.stop_request.pause = executor->stop_request.paused >= executor->generation;
    if (executor->stop_request.aborted < executor->generation || executor->aborted_at)
        return;

    executor->aborted_at = clock_nanoseconds();
    for (size_t i = 0; i < COUNT_OF(executor->groups); i++)
        if (executor->groups[i])
            collective_abort(executor->groups[i]);
}

static troupe_status interrupt(void *self, const void *note, size_t size)
{
    struct executor *executor = self;
    StopRequest *stop_request =
        note ? message_unpack(&stop_request__descriptor, (ProtobufCBinaryData){size, (uint8_t *)note}) : NULL;
    pthread_mutex_lock(&executor->lock);
    if (stop_request) {
        executor->stop_request.paused = stop_request->paused;
        executor->stop_request.aborted = stop_request->aborted;
        obey(executor);
    }
    pthread_mutex_unlock(&executor->lock);
    if (!note)
        executor->trainer.stop_request.interrupt = true;
    message_free(stop_request);
    return TROUPE_OK;
}

/* A worker that waits for its peers is not the one that is stuck, unless it goes on waiting after an abort.
 * Then it ends itself, and is replaced. */
static void watchdog(void *self, ActorReport *heartbeat)
{
    struct executor *executor = self;
    const struct profile *profile = &executor->trainer.profile;
    enum phase phase = profile->phase;
    int64_t now = clock_nanoseconds(), spent = now - profile->entered,
            timeout = executor->job->recovery->timeout * 1000000;

    pthread_mutex_lock(&executor->lock);
    bool is_meeting = phase == PHASE_REDUCE || phase == PHASE_VOTE || phase == PHASE_GATHER;
    bool is_waiting = is_meeting && !executor->trainer.workload.device->is_host;
    for (size_t i = 0; i < COUNT_OF(executor->groups); i++)
        is_waiting |= executor->groups[i] && collective_is_awaited(executor->groups[i]);
    bool is_overdue = executor->is_training && spent > timeout / 2;
    bool ignores_abort = is_overdue && (is_meeting || is_waiting) && executor->aborted_at &&
                         now - executor->aborted_at > timeout;
    pthread_mutex_unlock(&executor->lock);

    if (ignores_abort) {
        fprintf(stderr, "troupe: a collective did not return when it was aborted, so this worker ends\n");
        _exit(EXIT_FAILURE);
    }
    heartbeat->progress += (uint64_t)profile->entered + executor->trainer.writer.written;
    heartbeat->profile = tally_summarize(&profile->recent);
    if (is_overdue && !is_waiting) {
        struct text stuck = {0};
        text_printf(&stuck, "in the phase %s of step %" PRId64 ", for %.0fs", phase_name(phase),
                    profile->step, (double)spent / 1e9);
        crash_context_describe(crash_context_own(), &stuck);
        heartbeat->kind_case = ACTOR_REPORT__KIND_STUCK;
        heartbeat->stuck = stuck.data;
    }
}

/* The training thread */

static void set_groups(struct executor *executor, uint64_t generation, struct collective *group,
                       struct collective *handover)
{
    pthread_mutex_lock(&executor->lock);
    executor->generation = generation;
    executor->groups[0] = group;
    executor->groups[1] = handover;
    executor->aborted_at = 0;
    obey(executor);
    pthread_mutex_unlock(&executor->lock);
}

static void set_training(struct executor *executor, bool is_training)
{
    pthread_mutex_lock(&executor->lock);
    executor->is_training = is_training;
    pthread_mutex_unlock(&executor->lock);
}

static enum status unpack(const troupe_request *request, const ProtobufCMessageDescriptor *descriptor,
                          bool is_in_turn, void *out, struct error *err)
{
    void *message =
        is_in_turn
            ? message_unpack(descriptor, (ProtobufCBinaryData){request->size, (uint8_t *)request->argument})
            : NULL;
    *(void **)out = message;
    return message ? STATUS_OK
                   : error_set(err, STATUS_FAILED, "an executor got a %s that is malformed or out of turn",
                               descriptor->short_name);
}

/* A guest comes first, so that its CUDA libraries are the ones that the process gets. */
static enum status open_workload(struct workload *workload, const JobSpec *job, struct error *err)
{
    struct diagnostics diagnostics = {0};
    struct cargo cargo = {0};
    if (!job_is_python(job))
        workload_open(workload, job, false, &diagnostics);
    else if (guest_open(job, &cargo, err) == STATUS_OK)
        workload_open_python(workload, job, cargo, &diagnostics);
    else
        return STATUS_FAILED;

    enum status status = diagnostics_status(&diagnostics, err);
    diagnostics_free(&diagnostics);
    return status;
}

static enum status load(struct executor *executor, struct error *err)
{
    struct trainer *trainer = &executor->trainer;
    const JobSpec *job = executor->job;
    enum status status = open_workload(&trainer->workload, job, err);
    if (status != STATUS_OK)
        return status;

    trainer->own = course_create(&trainer->workload, NULL);
    facts_gather(&trainer->workload, trainer->own);
    hooks_open(&trainer->hooks);
    trainer->param_groups = memory_new(trainer->workload.cargo.group_count, sizeof *trainer->param_groups);
    scene_attach(trainer);
    actor_set_watchdog(trainer->actor, watchdog);
    struct device_settings settings = {(int)job->resources->cpus,
                                       (int)(job->resources->cpus * job->workers->max),
                                       workload_precision(&trainer->workload)};
    status = trainer->workload.device->open(&settings, &trainer->device, err);
    return status == STATUS_OK ? trainer->device->ops->reserve(trainer->device, DEVICE_CHUNK_BYTES, err)
                               : status;
}

static troupe_status prepare(void *self, troupe_request *request)
{
    struct executor *executor = self;
    struct error err;
    executor->trainer.actor = executor->trainer.writer.actor = actor_of(request);
    enum status status = unpack(request, &job_spec__descriptor, true, &executor->job, &err);
    return actor_conclude(request, status == STATUS_OK ? load(executor, &err) : status, &err);
}

static enum status listen_as(struct executor *executor, const RankAssignment *seat, const char *name,
                             size_t world_size, struct collective **out, ProtobufCBinaryData *address,
                             struct error *err)
{
    const struct backend *backend;
    struct text bytes = {0};
    struct membership membership = {(int)seat->rank, (int)world_size, seat->node_threads, seat->host,
                                    executor->trainer.device};
    enum status status = backend_find(name, &backend, err);
    if (status == STATUS_OK)
        status = collective_listen(backend, &membership, out, &bytes, err);
    *address = message_bytes(&bytes);
    return status;
}

static void leave_groups(struct executor *executor)
{
    set_groups(executor, executor->generation, NULL, NULL);
    station_destroy(executor->next);
    if (executor->handover)
        collective_retire(executor->handover);
    collective_destroy(executor->handover);
    executor->next = NULL;
    executor->handover = NULL;
}

static enum status take_seat(struct executor *executor, RankAssignment *seat, Endpoint *endpoint,
                             struct error *err)
{
    struct trainer *trainer = &executor->trainer;
    leave_groups(executor);
    struct station *station = executor->next = memory_new(1, sizeof *station);
    *station =
        (struct station){seat->generation, seat->rank, .device = trainer->device, .nodes = seat->nodes};
    plan_make(&station->plan, &trainer->workload, seat->n_nodes, seat->nodes);
    seat->nodes = NULL;
    seat->n_nodes = 0;

    size_t world_size = station->plan.world_size;
    enum status status = STATUS_OK;
    if (seat->rank < world_size)
        status =
            listen_as(executor, seat, seat->backend, world_size, &station->group, &endpoint->address, err);
    if (status == STATUS_OK && seat->leavers > 0)
        status = listen_as(executor, seat, seat->handover_backend, world_size + seat->leavers,
                           &executor->handover, &endpoint->handover_address, err);
    set_groups(executor, seat->generation, station->group, executor->handover);

    endpoint->host = string_copy(seat->host);
    endpoint->device = string_copy(trainer->device->name);
    endpoint->optimizer_bytes =
        seat->rank < world_size ? plan_memory(&station->plan, seat->rank, false).optimizer : 0;
    trainer_describe(trainer, endpoint);
    return status;
}

static troupe_status listen(void *self, troupe_request *request)
{
    struct executor *executor = self;
    struct error err;
    struct text packed = {0};
    RankAssignment *seat;
    Endpoint *endpoint = message_create(&endpoint__descriptor);
    FAULT_POINT("listen");
    enum status status =
        unpack(request, &rank_assignment__descriptor, executor->trainer.device != NULL, &seat, &err);
    if (status == STATUS_OK)
        status = take_seat(executor, seat, endpoint, &err);

    message_pack(endpoint, &packed);
    troupe_reply(request, packed.data, packed.length);
    text_free(&packed);
    message_free(endpoint);
    message_free(seat);
    return actor_conclude(request, status, &err);
}

static enum status connect_group(struct collective *group, const Members *roster, bool is_handover,
                                 struct error *err)
{
    struct address *addresses = memory_new(roster->n_endpoints, sizeof *addresses);
    for (size_t rank = 0; rank < roster->n_endpoints; rank++) {
        const Endpoint *endpoint = roster->endpoints[rank];
        ProtobufCBinaryData bytes = is_handover ? endpoint->handover_address : endpoint->address;
        addresses[rank] = (struct address){bytes.data, bytes.len, endpoint->host};
    }

    enum status status = group ? collective_connect(group, addresses, err) : STATUS_OK;
    free(addresses);
    return status;
}

/* All have listened, so nobody is still in the old group, even after a pause. */
static enum status run_generation(struct executor *executor, struct error *err)
{
    struct trainer *trainer = &executor->trainer;
    struct station *station = executor->next;
    if (executor->job->trainer->trace && station->group) /* a leaver keeps its rank's name */
        trace_begin(&trainer->profile.trace, trainer->actor, station->rank);
    profile_begin_generation(&trainer->profile);
    trainer->is_pausing = trainer->is_interrupted = false;
    trainer->writer.roster = executor->roster;
    if (trainer->station)
        collective_retire(trainer->station->group);

    enum status status = connect_group(executor->handover, executor->roster, true, err);
    if (status == STATUS_OK)
        status = connect_group(station->group, executor->roster, false, err);
    if (status != STATUS_OK)
        return status;

    executor->next = NULL;
    status = regroup(&(struct muster){trainer, executor->roster, station->rank,
                                      executor->handover ? executor->handover : station->group, station,
                                      .is_leaver = !station->group},
                     err);
    profile_enter(&trainer->profile, PHASE_BETWEEN);
    return status == STATUS_OK ? trainer_fit(trainer, err) : status;
}

static troupe_status train(void *self, troupe_request *request)
{
    struct executor *executor = self;
    struct trainer *trainer = &executor->trainer;
    struct error *err = &executor->ending;
    message_free(executor->roster);
    enum status status =
        unpack(request, &members__descriptor, executor->next != NULL, &executor->roster, err);
    set_training(executor, true);
    if (status == STATUS_OK)
        status = run_generation(executor, err);

    /* So peers learn of a break at once. A leaver that is done, or a pause, must not pass for one. */
    if (status == STATUS_BROKEN && !trainer->is_pausing && executor->groups[0])
        collective_retire(executor->groups[0]);
    profile_enter(&trainer->profile,
                  PHASE_CHECKPOINT); /* it is out of any collective, however long this takes */
    writer_wait(&trainer->writer);
    profile_enter(&trainer->profile, PHASE_BETWEEN);
    trace_flush(&trainer->profile.trace);
    set_training(executor, false);

    if (status != STATUS_BROKEN && trainer->course)
        trainer_replay(trainer);
    if (status == STATUS_OK)
        profile_publish(&trainer->profile, trainer->station->rank, trainer->actor);
    return actor_conclude(request, status, err);
}

static troupe_status create(void **self, troupe_options *options)
{
    (void)options;
    struct executor *executor = *self = memory_new(1, sizeof *executor);
    pthread_mutex_init(&executor->lock, NULL);
    return TROUPE_OK;
}

static troupe_status destroy(void *self)
{
    struct executor *executor = self;
    struct trainer *trainer = &executor->trainer;
    bool has_left = executor->roster && executor->handover && !executor->groups[0];
    if (trainer->station && trainer->station->group && trainer->course) {
        collective_retire(trainer->station->group);
        callbacks_abandon(trainer, has_left ? NULL : executor->ending.message);
    }

    leave_groups(executor);
    writer_free(&trainer->writer);
    trainer_drop_formers(trainer);
    station_destroy(trainer->station);
    if (trainer->device)
        trainer->device->ops->close(trainer->device);
    wishes_free(&trainer->hooks.wishes);
    free(trainer->param_groups);
    workload_close(&trainer->workload);

    void *messages[] = {trainer->course, trainer->own, executor->roster, executor->job};
    for (size_t i = 0; i < COUNT_OF(messages); i++)
        message_free(messages[i]);
    pthread_mutex_destroy(&executor->lock);
    free(executor);
    return TROUPE_OK;
}

TROUPE_ACTOR("executor", TROUPE_HOOK(create, create), TROUPE_HOOK(destroy, destroy),
             TROUPE_HOOK(interrupt, interrupt), TROUPE_METHOD("prepare", prepare),
             TROUPE_METHOD("listen", listen), TROUPE_METHOD("train", train));

const troupe_plugin *const executor_class = &troupe_entry;
