#include "worker/train/plan.h"

#include "base/memory.h"
#include "rpc/job/job.h"
#include "worker/optim/optimizer.h"

#include <stdlib.h>
#include <string.h>

/* Best is a node that has no copy yet, then a worker with few mirrors, then the next rank. */
static size_t choose_mirror(const struct plan *plan, const uint32_t *nodes, const size_t *holders,
                            size_t count, const size_t *loads)
{
    size_t best = 0, least = SIZE_MAX;
    for (size_t distance = 1; distance < plan->world_size; distance++) {
        size_t rank = (holders[0] + distance) % plan->world_size, cost = loads[rank];
        for (size_t i = 0; i < count && cost != SIZE_MAX; i++) {
            if (holders[i] == rank)
                cost = SIZE_MAX;
            else if (nodes && nodes[holders[i]] == nodes[rank])
                cost += plan->world_size;
        }
        if (cost < least) {
            least = cost;
            best = rank;
        }
    }
    return best;
}

static void choose_holders(struct plan *plan, const uint32_t *nodes)
{
    plan->holders = memory_new(plan->shard_count * plan->copies, sizeof *plan->holders);
    size_t *loads = memory_new(plan->world_size, sizeof *loads);
    for (size_t copy = 0; copy < plan->copies; copy++) {
        for (size_t shard = 0; shard < plan->shard_count; shard++) {
            size_t *holders = plan->holders + shard * plan->copies;
            holders[copy] = plan->zero_stage == 0 ? copy
                            : copy == 0           ? shard
                                                  : choose_mirror(plan, nodes, holders, copy, loads);
            loads[holders[copy]]++;
        }
    }
    free(loads);
}

static void count_steps(struct plan *plan)
{
    const struct dataset *train = &plan->workload->train;
    const TrainerSpec *trainer = plan->workload->job->trainer;
    size_t longest = 0;
    for (size_t lane = 0; lane < train->lane_count; lane++)
        longest = size_max(longest, train->lanes[lane].count);
    plan->steps_per_epoch = (int64_t)divide_up(longest, plan->batch_size / size_max(1, train->lane_count));

    if (!trainer->max_epochs ||
        __builtin_mul_overflow(trainer->max_epochs, plan->steps_per_epoch, &plan->total_steps))
        plan->total_steps = INT64_MAX;
    if (trainer->max_steps && trainer->max_steps < plan->total_steps)
        plan->total_steps = trainer->max_steps;
}

void plan_make(struct plan *plan, const struct workload *workload, size_t world_size, const uint32_t *nodes)
{
    const JobSpec *job = workload->job;
    size_t copies = 1 + (size_t)job->recovery->mirrors;
    *plan = (struct plan){
        .workload = workload,
        .world_size = world_size,
        .zero_stage = world_size > copies ? (int)job->trainer->zero_stage : 0,
        .is_exact = job->trainer->exact,
        .scales_loss = strcmp(job->trainer->precision, "fp16") == 0,
        .precision = workload_precision(workload),
        .batch_size = (size_t)job->trainer->batch_size,
    };
    layout_make(&plan->layout, &workload->model, world_size, plan->is_exact ? SQUARES_BLOCK : 1);
    size_t in_flight = size_min(workload->device->is_host ? 1 : 2, plan->layout.bucket_count);
    if (plan->zero_stage == 2 || plan->is_exact)
        plan->slots = in_flight;
    if (plan->precision != TROUPE_FLOAT32 && world_size > 1 && !plan->is_exact)
        plan->wires = in_flight;

    plan->shard_count = plan->zero_stage > 0 ? world_size : 1;
    plan->copies = plan->zero_stage > 0 ? copies : world_size;
    choose_holders(plan, nodes);

    size_t parts = plan->is_exact ? 1 : job_is_by_file(job) ? job_lanes(job) : world_size;
    size_t samples = size_max(workload->train.samples, workload->val.samples);
    plan->micro_batch_size = job_is_by_file(job) ? size_min(plan->batch_size / parts, samples)
                                                 : divide_up(size_min(plan->batch_size, samples), parts);
    if (job->trainer->micro_batch_size)
        plan->micro_batch_size = size_min(plan->micro_batch_size, (size_t)job->trainer->micro_batch_size);
    count_steps(plan);
}

void plan_free(struct plan *plan)
{
    layout_free(&plan->layout);
    free(plan->holders);
    plan->holders = NULL;
}

bool plan_holds(const struct plan *plan, size_t rank, size_t shard)
{
    for (size_t copy = 0; copy < plan->copies; copy++)
        if (plan->holders[shard * plan->copies + copy] == rank)
            return true;
    return false;
}

struct range plan_part(const struct plan *plan, size_t tensor, size_t shard)
{
    if (plan->zero_stage > 0)
        return layout_owned(&plan->layout, tensor, shard);
    return (struct range){0, plan->workload->model.tensors[tensor].count};
}

static size_t floats_per_sample(const struct model *model)
{
    size_t floats = model->format.inputs + sample_target_width(&model->format);
    for (size_t buffer = 0; buffer < model->buffer_count; buffer++)
        floats += sample_rows(&model->format) * model_buffer_stride(model, buffer);
    return floats;
}

struct memory_use plan_memory(const struct plan *plan, size_t rank, bool shares_parameters)
{
    const struct model *model = &plan->workload->model;
    const struct layout *layout = &plan->layout;
    size_t held = 0, mirrored = 0;
    for (size_t shard = 0; shard < plan->shard_count; shard++) {
        if (!plan_holds(plan, rank, shard))
            continue;
        for (size_t tensor = 0; tensor < model->tensor_count; tensor++)
            held += plan_part(plan, tensor, shard).count;
        mirrored += shard == plan_own_shard(plan, rank) ? 0 : layout->shard_length;
    }

    bool has_masters = plan->precision != TROUPE_FLOAT32;
    size_t size = type_size(plan->precision), moments = optimizer_moments(plan->workload->job->optimizer);
    size_t bucket = layout->largest_share * layout->world_size;
    size_t summed = plan->slots > 0 && plan->zero_stage > 0 ? layout->shard_length : layout->length;
    return (struct memory_use){
        .parameters = size * ((has_masters ? 0 : mirrored) +
                              (shares_parameters ? layout->shard_length : layout->length)),
        .gradients = sizeof(float) * (mirrored + summed + (plan->slots + plan->is_exact) * bucket) +
                     size * plan->wires * bucket,
        .optimizer = sizeof(float) * held * (moments + has_masters),
        .activations = sizeof(float) * floats_per_sample(model) * plan->micro_batch_size,
        .checkpoint = sizeof(float) * layout->shard_length * (moments + 1),
    };
}
