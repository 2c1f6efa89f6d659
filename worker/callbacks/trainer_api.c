/* Answers the calls of <troupe/trainer.h> that only read, and puts the whole table together. */
#include "worker/callbacks/hook_call.h"
#include "worker/data/assignment.h"
#include "worker/optim/schedule.h"

#include <math.h>

static const struct training_view *view_of(troupe_trainer *handle)
{
    return hook_call_of(handle)->view;
}

/* The position */

static int get_rank(troupe_trainer *handle)
{
    return (int)elastic_group(view_of(handle)->engine)->rank;
}

static int get_world_size(troupe_trainer *handle)
{
    return (int)elastic_group(view_of(handle)->engine)->world_size;
}

static struct batching batching_of(troupe_trainer *handle)
{
    return workload_batching(view_of(handle)->workload, (size_t)get_world_size(handle));
}

/* What fires between two epochs is about the earlier one. */
static int get_epoch(troupe_trainer *handle)
{
    const TrainerState *state = view_of(handle)->run->state;
    int hook = hook_call_of(handle)->hook;
    bool looks_back = hook == TROUPE_ID_on_save_checkpoint || hook == TROUPE_ID_on_log;
    if (looks_back && !state->is_epoch_open && state->step > 0)
        return (int)((state->step - 1) / batching_of(handle).steps_per_epoch);
    return (int)state->epoch;
}

static int64_t get_step(troupe_trainer *handle)
{
    const struct hook_call *call = hook_call_of(handle);
    const RunState *run = call->view->run;
    bool is_within_step =
        (call->hook >= TROUPE_ID_on_train_batch_start && call->hook <= TROUPE_ID_on_train_batch_end) ||
        (call->scope == SCOPE_NONE && call->number > run->calls);
    return run->state->step + (is_within_step && run->stage == STAGE_STEP);
}

static size_t get_samples(troupe_trainer *handle)
{
    int64_t step = get_step(handle);
    if (step == 0)
        return 0;

    struct batching batching = batching_of(handle);
    struct assignment assignment = {0};
    assignment_make(&assignment, &batching, batching.train, (size_t)((step - 1) % batching.steps_per_epoch),
                    (size_t)get_rank(handle));
    size_t samples = assignment.samples;
    assignment_free(&assignment);
    return samples;
}

/* Metrics */

static bool get_metric(troupe_trainer *handle, const char *name, double *value)
{
    const Metric *metric = name ? run_state_metric(view_of(handle)->run, name) : NULL;
    if (metric && value)
        *value = metric->value;
    return metric != NULL;
}

static double get_loss(troupe_trainer *handle)
{
    double loss = NAN;
    get_metric(handle, "loss", &loss);
    return loss;
}

static double get_learning_rate(troupe_trainer *handle)
{
    return schedule_base_rate(view_of(handle)->workload->job, view_of(handle)->run->state);
}

static uint64_t get_peak_memory(troupe_trainer *handle)
{
    struct device *device = view_of(handle)->device;
    return device->ops->peak_memory(device);
}

/* Parameters */

static const struct model *model_of(troupe_trainer *handle)
{
    return &view_of(handle)->workload->model;
}

static const char *get_tensor_name(troupe_trainer *handle, size_t index)
{
    return index < model_of(handle)->tensor_count ? model_of(handle)->tensors[index].name : NULL;
}

static size_t get_tensor_size(troupe_trainer *handle, const char *name)
{
    const struct tensor *tensor = model_find(model_of(handle), name);
    return tensor ? tensor->count : 0;
}

static const size_t *get_tensor_shape(troupe_trainer *handle, const char *name, size_t *dimensions)
{
    const struct tensor *tensor = model_find(model_of(handle), name);
    *dimensions = tensor ? tensor->rank : 0;
    return tensor ? tensor->shape : NULL;
}

static troupe_status read_parameter(troupe_trainer *handle, const char *name, float *values, size_t count)
{
    struct hook_call *call = hook_call_of(handle);
    size_t tensor;
    if (!hook_call_find_tensor(call, name, count, &tensor) || !hook_call_may_read_parameters(call))
        return TROUPE_FAILED;

    struct error err;
    const struct shard_store *store = &elastic_replica(call->view->engine)->store;
    return hook_call_note(call, shard_store_read(store, tensor, (struct range){0, count}, values, &err),
                          &err);
}

/* The table */

static void fail(troupe_call *call, const char *format, va_list arguments)
{
    call_result_vfail(&CONTAINER_OF(call, struct hook_call, handle.call)->result, format, arguments);
}

void hook_call_init(struct hook_call *call, const struct training_view *view)
{
    static troupe_trainer_api api = {
        .rank = get_rank,
        .world_size = get_world_size,
        .epoch = get_epoch,
        .step = get_step,
        .samples = get_samples,
        .metric = get_metric,
        .loss = get_loss,
        .learning_rate = get_learning_rate,
        .peak_memory = get_peak_memory,
        .tensor_name = get_tensor_name,
        .tensor_size = get_tensor_size,
        .tensor_shape = get_tensor_shape,
        .read_parameter = read_parameter,
    };
    trainer_api_add_requests(&api);
    trainer_api_add_collectives(&api);
    trainer_api_add_files(&api);
    *call = (struct hook_call){.handle = {{fail}, &api}, .view = view};
}
