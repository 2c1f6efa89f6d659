#include "worker/loop/executor.h"

#include "base/fault.h"
#include "rpc/job/job.h"
#include "rpc/proto/message.h"
#include "worker/loop/fit.h"
#include "worker/loop/job_fingerprint.h"
#include "worker/loop/loop_state.h"

#include <stdlib.h>

static struct fit_loop the_loop;

static enum status open_workload(struct workload *workload, const JobSpec *job, struct error *err)
{
    if (!job->model) /* as a scheduler's stored state may have it */
        return error_set(err, STATUS_INVALID,
                         "an earlier release's troupe.Trainer queued this job; fit again");

    struct diagnostics diagnostics = {0};
    workload_open(workload, job, false, &diagnostics);
    enum status status = diagnostics_status(&diagnostics, err);
    diagnostics_free(&diagnostics);
    return status;
}

static enum status open_device(struct fit_loop *loop, const JobSpec *job, struct error *err)
{
    const struct device_ops *ops = loop->workload.device;
    struct device_settings settings = {(int)job->resources->cpus,
                                       (int)(job->resources->cpus * job->workers->max),
                                       .precision = loop->sharding.precision};
    enum status status = workload_check_fusion(&loop->workload, err);
    if (status == STATUS_OK)
        status = ops->open(&settings, &loop->view.device, err);
    if (status == STATUS_OK)
        status = ops->reserve(loop->view.device, DEVICE_CHUNK_BYTES, err);
    if (status == STATUS_OK && workload_is_fused(&loop->workload))
        status = ops->fused->start(loop->view.device, job->trainer->exact, err);
    return status;
}

static enum status open_loop(struct fit_loop *loop, const JobSpec *job, struct error *err)
{
    FAULT_POINT("prepare");
    enum status status = open_workload(&loop->workload, job, err);
    if (status != STATUS_OK)
        return status;

    loop->sharding = workload_sharding(&loop->workload);
    loop->fingerprint = job_fingerprint_make(&loop->workload);
    callbacks_open(&loop->callbacks, &loop->view);
    return open_device(loop, job, err);
}

static void close_loop(struct fit_loop *loop)
{
    callbacks_close(&loop->callbacks);
    if (loop->view.device)
        loop->view.device->ops->close(loop->view.device);
    workload_close(&loop->workload);
    message_free(loop->fingerprint);
    message_free(loop->view.run);
}

/* Any worker may be the last that has some of the events. */
static void publish_rest(const struct fit_loop *loop, enum status status)
{
    const struct training_view *view = &loop->view;
    elastic_await_checkpoint(view->engine);
    if (view->run && elastic_is_member(view->engine))
        run_state_replay(view->run, view->actor);
    if (status == STATUS_OK)
        profile_publish(&loop->profile, elastic_group(view->engine)->rank, view->actor);
}

static void train(struct fit_loop *loop)
{
    struct elastic_client client = loop_state_client(loop);
    struct elastic_settings settings =
        elastic_settings_of(loop->workload.job, loop->view.actor, loop->view.device, &loop->profile);
    struct elastic *engine = loop->view.engine = elastic_create(&settings, &client);

    struct error err;
    enum status status = fit(loop, &err);
    profile_enter(&loop->profile, PHASE_CHECKPOINT);
    publish_rest(loop, status);
    elastic_finish(engine, status, &err);

    callbacks_abandon(&loop->callbacks,
                      status == STATUS_OK || elastic_is_leaver(engine) ? NULL : err.message);
    compute_close(&loop->compute);
    elastic_destroy(engine);
}

void executor_serve(struct actor *actor, const struct actor_call *prepare)
{
    struct fit_loop *loop = &the_loop;
    loop->view = (struct training_view){&loop->workload, .actor = actor};

    struct error err;
    JobSpec *job = message_unpack(&job_spec__descriptor,
                                  (ProtobufCBinaryData){prepare->size, (uint8_t *)prepare->argument});
    enum status status =
        job ? open_loop(loop, job, &err) : error_set(&err, STATUS_FAILED, "an executor got a malformed job");
    actor_reply(actor, status, NULL, &err);

    if (status == STATUS_OK)
        train(loop);
    for (struct actor_call call; actor_next_call(actor, &call);)
        continue; /* it has failed, and waits to be stopped */
    close_loop(loop);
    message_free(job);
}
