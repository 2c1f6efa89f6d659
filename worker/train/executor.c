#include "worker/train/executor.h"

#include "base/memory.h"
#include "rpc/proto/message.h"
#include "worker/train/trainer.h"

#include <pthread.h>
#include <stdlib.h>

struct executor {
    struct actor *actor;
    JobSpec *job;
    struct workload workload;
    struct plan plan;
    struct device *device;
    size_t rank;

    pthread_mutex_t lock; /* over the rest, against `interrupt` */
    struct collective *group;
    bool is_interrupted;
};

static enum status out_of_turn(struct error *err)
{
    return error_set(err, STATUS_FAILED, "an executor is called to prepare, listen and train, once each");
}

static enum status prepare(void *self, const void *argument, struct text *result, struct error *err)
{
    (void)result;
    struct executor *executor = self;
    if (executor->job)
        return out_of_turn(err);

    struct faults faults = {0};
    executor->job = message_copy(argument);
    workload_open(&executor->workload, executor->job, false, &faults);
    enum status status = faults_status(&faults, err);
    faults_free(&faults);
    return status;
}

static void adopt_group(struct executor *executor, struct collective *group)
{
    pthread_mutex_lock(&executor->lock);
    executor->group = group;
    if (executor->is_interrupted)
        collective_abort(group);
    pthread_mutex_unlock(&executor->lock);
}

static enum status open_group(struct executor *executor, const Seat *seat, struct text *address,
                              struct error *err)
{
    const struct backend *backend;
    struct collective *group = NULL;
    struct device_settings settings = {(int)executor->job->resources->cpus, seat->node_threads};
    struct membership membership = {seat->rank, seat->world_size, seat->node_threads, seat->host, NULL};

    enum status status = executor->workload.device->open(&settings, &executor->device, err);
    membership.device = executor->device;
    if (status == STATUS_OK)
        status = backend_find(seat->backend, &backend, err);
    if (status == STATUS_OK)
        status = collective_listen(backend, &membership, &group, address, err);
    if (status == STATUS_OK)
        adopt_group(executor, group);
    return status;
}

static enum status listen(void *self, const void *argument, struct text *result, struct error *err)
{
    struct executor *executor = self;
    const Seat *seat = argument;
    if (!executor->job || executor->plan.workload)
        return out_of_turn(err);
    executor->rank = (size_t)seat->rank;
    plan_make(&executor->plan, &executor->workload, (size_t)seat->world_size);

    struct text address = {0};
    enum status status = open_group(executor, seat, &address, err);
    if (status == STATUS_OK) {
        Endpoint endpoint = ENDPOINT__INIT;
        endpoint.address = message_bytes(&address);
        endpoint.device = executor->device->name;
        endpoint.optimizer_bytes = plan_memory(&executor->plan, executor->rank, false).optimizer;
        message_pack(&endpoint, result);
    }
    text_free(&address);
    return status;
}

static enum status connect_group(struct executor *executor, const Roster *roster, struct error *err)
{
    struct address *addresses = memory_new(roster->n_addresses, sizeof *addresses);
    for (size_t rank = 0; rank < roster->n_addresses; rank++)
        addresses[rank] = (struct address){roster->addresses[rank].data, roster->addresses[rank].len};

    enum status status = collective_connect(executor->group, addresses, err);
    free(addresses);
    return status;
}

static enum status train(void *self, const void *argument, struct text *result, struct error *err)
{
    (void)result;
    struct executor *executor = self;
    const Roster *roster = argument;
    if (!executor->group || roster->n_addresses != executor->plan.layout.world_size)
        return out_of_turn(err);

    struct trainer trainer = {&executor->plan, executor->device, executor->group, executor->actor,
                              .rank = executor->rank};
    enum status status = connect_group(executor, roster, err);
    if (status == STATUS_OK)
        status = trainer_open(&trainer, err);
    if (status == STATUS_OK)
        status = trainer_fit(&trainer, err);
    trainer_close(&trainer);
    return status;
}

static void interrupt(void *self)
{
    struct executor *executor = self;
    pthread_mutex_lock(&executor->lock);
    executor->is_interrupted = true;
    if (executor->group)
        collective_abort(executor->group);
    pthread_mutex_unlock(&executor->lock);
}

static void *create(struct actor *actor)
{
    struct executor *executor = memory_new(1, sizeof *executor);
    executor->actor = actor;
    pthread_mutex_init(&executor->lock, NULL);
    return executor;
}

static void destroy(void *self)
{
    struct executor *executor = self;
    collective_destroy(executor->group);
    if (executor->device)
        executor->device->ops->close(executor->device);
    plan_free(&executor->plan);
    workload_close(&executor->workload);
    message_free(executor->job);
    pthread_mutex_destroy(&executor->lock);
    free(executor);
}

const struct actor_class executor_class = {
    .name = "executor",
    .methods =
        (const struct actor_method[]){
            {"prepare", &job_spec__descriptor, prepare},
            {"listen", &seat__descriptor, listen},
            {"train", &roster__descriptor, train},
            {NULL, NULL, NULL},
        },
    .create = create,
    .destroy = destroy,
    .interrupt = interrupt,
};
