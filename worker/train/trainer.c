#include "worker/train/trainer.h"

#include "base/memory.h"

#include <math.h>
#include <stdlib.h>

/* Room for all that a step uploads, the prefetch included. Past the limit, a step waits more than once. */
static enum status reserve_uploads(struct trainer *trainer, struct error *err)
{
    enum { MOST_BYTES = 256 << 20, SLACK = 256 /* for alignment */ };
    const struct plan *plan = trainer->plan;
    size_t share = plan_share(plan, plan_batch(plan, &plan->workload->train, 0), 0).count;
    size_t each = pass_upload_bytes(plan) + SLACK, uploads = 1 + divide_up(share, plan->micro_batch_size);
    size_t bytes = each * size_min(uploads, 1 + MOST_BYTES / each) + DEVICE_CHUNK_BYTES; /* and the vote */
    return trainer->device->ops->reserve(trainer->device, bytes, err);
}

static enum status allocate_parameters(struct trainer *trainer, struct error *err)
{
    size_t bytes = trainer->plan->layout.length * sizeof(float);
    void *memory = NULL;
    enum status status = trainer->plan->zero_stage > 0
                             ? collective_allocate_common(trainer->group, bytes, &memory, err)
                             : trainer->device->ops->allocate(trainer->device, bytes, &memory, err);
    trainer->parameters = memory;
    return status == STATUS_OK ? status : error_wrap(err, status, "the parameters");
}

static enum status create_optimizer(struct trainer *trainer, struct error *err)
{
    const struct workload *workload = trainer->plan->workload;
    struct owned_part *parts = NULL;
    size_t count = 0;
    for (size_t tensor = 0; tensor < workload->model.tensor_count; tensor++) {
        struct range range = plan_updated(trainer->plan, tensor, trainer->rank);
        if (range.count > 0)
            *APPEND(parts, count) = (struct owned_part){
                .tensor = tensor,
                .name = workload->model.tensors[tensor].name,
                .parameters = trainer->parameters + range.first,
                .gradient = gradients_summed(trainer->gradients, tensor, range.first),
                .count = range.count,
            };
    }

    enum status status =
        optimizer_create(workload->job, trainer->device, parts, count, &trainer->optimizer, err);
    free(parts);
    return status;
}

static enum status open_pass(struct trainer *trainer, struct error *err)
{
    trainer->pass = (struct pass){
        .plan = trainer->plan,
        .device = trainer->device,
        .gradients = trainer->gradients,
        .parameters = trainer->parameters,
        .score = &trainer->vote.on_device->score,
    };
    return pass_open(&trainer->pass, err);
}

enum status trainer_open(struct trainer *trainer, struct error *err)
{
    const struct plan *plan = trainer->plan;
    trainer->loss = NAN;
    callbacks_open(trainer);

    enum status status = reserve_uploads(trainer, err);
    if (status == STATUS_OK)
        status = allocate_parameters(trainer, err);
    if (status == STATUS_OK)
        status =
            gradients_create(plan, trainer->rank, trainer->device, trainer->group, &trainer->gradients, err);
    if (status == STATUS_OK)
        status = create_optimizer(trainer, err);
    if (status == STATUS_OK)
        status = vote_open(&trainer->vote, trainer->device, trainer->group,
                           plan->workload->model.tensor_count, err);
    if (status == STATUS_OK)
        status = open_pass(trainer, err);
    return status == STATUS_OK ? weights_start(trainer, err) : status;
}

void trainer_close(struct trainer *trainer)
{
    free(trainer->epoch_losses);
    metrics_free(&trainer->metrics);
    pass_close(&trainer->pass);
    vote_close(&trainer->vote);
    optimizer_destroy(trainer->optimizer);
    gradients_destroy(trainer->gradients);
}

enum status trainer_agree(struct trainer *trainer, struct error *err)
{
    trainer->vote.cast->stops = trainer->wants_stop;
    trainer->vote.cast->metrics = (double)trainer->metrics.count;
    enum status status = vote_hold(&trainer->vote, err);
    if (status != STATUS_OK)
        return status;

    trainer->is_stopping = trainer->vote.tally->stops > 0;
    if (trainer->vote.tally->metrics == 0)
        return STATUS_OK;
    return metrics_publish(&trainer->metrics, trainer->group, trainer->rank, trainer->plan->layout.world_size,
                           trainer->actor, err);
}
