#include "worker/train/plan.h"

#include "worker/optim/optimizer.h"

void plan_make(struct plan *plan, const struct workload *workload, size_t world_size)
{
    const TrainerSpec *trainer = workload->job->trainer;
    *plan = (struct plan){
        .workload = workload,
        .zero_stage = world_size > 1 ? (int)trainer->zero_stage : 0,
        .batch_size = (size_t)trainer->batch_size,
    };
    layout_make(&plan->layout, &workload->model, world_size);
    plan->slots = size_min(workload->device->is_host ? 1 : 2, plan->layout.bucket_count);

    size_t largest_batch =
        size_min(plan->batch_size, size_max(workload->train.samples, workload->val.samples));
    plan->micro_batch_size = divide_up(largest_batch, world_size);
    if (trainer->micro_batch_size)
        plan->micro_batch_size = size_min(plan->micro_batch_size, (size_t)trainer->micro_batch_size);

    plan->steps_per_epoch = (int64_t)divide_up(workload->train.samples, plan->batch_size);
    if (!trainer->max_epochs ||
        __builtin_mul_overflow(trainer->max_epochs, plan->steps_per_epoch, &plan->total_steps))
        plan->total_steps = INT64_MAX;
    if (trainer->max_steps && trainer->max_steps < plan->total_steps)
        plan->total_steps = trainer->max_steps;
}

void plan_free(struct plan *plan)
{
    layout_free(&plan->layout);
}

struct range plan_batch(const struct plan *plan, const struct dataset *dataset, size_t index)
{
    return range_overlap((struct range){index * plan->batch_size, plan->batch_size},
                         (struct range){0, dataset->samples});
}

struct range plan_share(const struct plan *plan, struct range batch, size_t rank)
{
    struct range share = range_split(batch.count, rank, plan->layout.world_size);
    return (struct range){batch.first + share.first, share.count};
}

struct range plan_updated(const struct plan *plan, size_t tensor, size_t rank)
{
    if (plan->zero_stage > 0)
        return layout_owned(&plan->layout, tensor, rank);
    return (struct range){plan->layout.tensors[tensor].offset, plan->workload->model.tensors[tensor].count};
}

struct memory_use plan_memory(const struct plan *plan, size_t rank, bool shares_parameters)
{
    const struct model *model = &plan->workload->model;
    const struct layout *layout = &plan->layout;

    size_t updated = 0, columns = model->format.inputs + sample_target_width(&model->format);
    for (size_t tensor = 0; tensor < model->tensor_count; tensor++)
        updated += plan_updated(plan, tensor, rank).count;
    for (size_t buffer = 0; buffer < model->buffer_count; buffer++)
        columns += model->buffer_columns[buffer];

    size_t in_flight = plan->slots * layout->largest_share * layout->world_size;
    return (struct memory_use){
        .parameters = sizeof(float) *
                      (shares_parameters && plan->zero_stage > 0 ? layout->shard_length : layout->length),
        .gradients =
            sizeof(float) * (plan->zero_stage == 2 ? layout->shard_length + in_flight : layout->length),
        .optimizer = sizeof(float) * updated * optimizer_moments(plan->workload->job->optimizer),
        .activations = sizeof(float) * columns * plan->micro_batch_size,
    };
}
