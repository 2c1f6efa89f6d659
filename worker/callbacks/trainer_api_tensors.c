/* Answers the calls of <troupe/trainer.h> that are about tensors, and need no other worker. */
#include "plugins/loader/callback.h"
#include "worker/callbacks/hook_call.h"
#include "worker/optim/loss_scale.h"

static const struct model *model_of(troupe_trainer *handle)
{
    return &hook_call_of(handle)->view->workload->model;
}

static const struct replica *replica_of(troupe_trainer *handle)
{
    return elastic_replica(hook_call_of(handle)->view->engine);
}

/* Names and shapes */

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

static bool is_frozen(troupe_trainer *handle, const char *name)
{
    (void)handle, (void)name;
    return false;
}

/* Reading and changing the weights */

static troupe_status read_parameter(troupe_trainer *handle, const char *name, float *values, size_t count)
{
    struct hook_call *call = hook_call_of(handle);
    struct weights_source source;
    size_t tensor;
    if (!hook_call_find_tensor(call, name, count, &tensor) || !hook_call_find_weights(call, &source))
        return TROUPE_FAILED;

    struct error err;
    enum status status = weights_read(&source, tensor, (struct range){0, count}, values, &err);

    /* The callback may have taken some tensors into its state, and not the rest. */
    if (status == STATUS_BROKEN && call->plugin->table.hooks[TROUPE_ID_on_save_checkpoint].function)
        elastic_void_state(call->view->engine);
    return hook_call_note(call, status, &err);
}

/* Whether the hook fires once more for a job that has resumed, whose checkpoint has what it did. */
static bool is_repeated(const struct hook_call *call)
{
    const RunState *run = call->view->run;
    if (run->stage == STAGE_EPOCH_START)
        return run->state->is_epoch_open;
    return run->stage <= STAGE_TRAIN_START && hook_call_saved_state(call);
}

static troupe_status change_weights(struct hook_call *call, const char *function, struct weight_change change)
{
    if (hook_call_is_local(call) || call->hook == TROUPE_ID_on_membership_change ||
        call->hook == TROUPE_ID_on_validation_batch_start || call->hook == TROUPE_ID_on_validation_batch_end)
        return troupe_fail(&call->handle, "this hook may not call %s", function);
    if (call->scope != SCOPE_ALL || is_repeated(call))
        return TROUPE_OK;

    struct error err;
    change.call = call->number;
    change.is_in_validation =
        call->hook >= TROUPE_ID_on_validation_start && call->hook <= TROUPE_ID_on_validation_end;
    change.own_arrays = hook_call_arrays(call);
    hook_call_describe(call, function, change.origin, sizeof change.origin);
    return hook_call_note(call, weight_changes_add(&call->changes, &change, &err), &err);
}

static troupe_status write_parameter(troupe_trainer *handle, const char *name, const float *values,
                                     size_t count)
{
    struct hook_call *call = hook_call_of(handle);
    struct weight_change change = {.count = count, .values = (float *)values};
    if (!values)
        return troupe_fail(handle, "troupe_write_parameter was given no values");
    return hook_call_find_tensor(call, name, count, &change.index)
               ? change_weights(call, "troupe_write_parameter", change)
               : TROUPE_FAILED;
}

static troupe_status swap_tensor_state(troupe_trainer *handle, troupe_tensor_state state)
{
    struct hook_call *call = hook_call_of(handle);
    struct weight_change change = {0};
    return hook_call_find_array(call, state, &change.index)
               ? change_weights(call, "troupe_swap_tensor_state", change)
               : TROUPE_FAILED;
}

/* On the device */

static bool get_gpu_stream(troupe_trainer *handle, void **stream)
{
    struct device *device = hook_call_of(handle)->view->device;
    if (stream)
        *stream = device->ops->is_host ? NULL : device->ops->stream(device);
    return !device->ops->is_host;
}

static troupe_slice get_parameter_slice(troupe_trainer *handle, const char *name)
{
    struct hook_call *call = hook_call_of(handle);
    struct weights_source source;
    size_t tensor, count = get_tensor_size(handle, name);
    if (call->view->workload->job->trainer->zero_stage == 3)
        call_result_fail(&call->result,
                         "troupe_parameter_slice: at trainer.zero_stage 3 no worker has a whole "
                         "parameter; use troupe_read_parameter or troupe_state_parts");
    if (call->result.failed || !hook_call_find_tensor(call, name, count, &tensor) ||
        !hook_call_find_weights(call, &source))
        return (troupe_slice){0};
    return (troupe_slice){shard_store_parameter(source.store, tensor, 0), 0, count,
                          source.store->partition->sharding->precision, 1};
}

static troupe_slice get_gradient_slice(troupe_trainer *handle, const char *name)
{
    struct hook_call *call = hook_call_of(handle);
    size_t tensor, count = get_tensor_size(handle, name);
    if (!hook_call_has_gradient(call, "troupe_gradient_slice") ||
        !hook_call_find_tensor(call, name, count, &tensor))
        return (troupe_slice){0};

    const struct replica *replica = replica_of(handle);
    struct range ours = replica->partition.reduces_to_all
                            ? (struct range){0, count}
                            : layout_owned(&replica->partition.layout, tensor, replica->group.rank);
    troupe_slice slice = {.type = TROUPE_FLOAT32,
                          .scale =
                              (float)loss_scale_value(call->view->run->state, call->view->workload->job)};
    if (ours.count > 0) {
        slice.data = gradients_summed(replica->gradients, tensor, ours.first);
        slice.first = ours.first;
        slice.count = ours.count;
    }
    return slice;
}

static void lerp(troupe_trainer *handle, float *to, troupe_slice from, float weight)
{
    struct hook_call *call = hook_call_of(handle);
    struct device *device = call->view->device;
    if (callback_can_lerp(to, from, weight, &call->result))
        device->ops->lerp(device, to, vector_of(from.data, from.count, from.type), weight);
}

static void list_parts(const struct shard_store *store, size_t shard, size_t array, struct state_parts *out)
{
    struct tensor_table tensors = store->partition->sharding->tensors;
    for (size_t i = 0; i < tensors.count; i++) {
        struct range part = partition_part(store->partition, i, shard);
        if (part.count == 0)
            continue;
        troupe_slice weights = {shard_store_at(store, shard, STATE_WEIGHTS, i, part.first), part.first,
                                part.count, TROUPE_FLOAT32, 1};
        *APPEND(out->items, out->count) = (troupe_state_part){
            tensors.entries[i].name, weights, shard_store_at(store, shard, array, i, part.first)};
    }
}

static const troupe_state_part *get_state_parts(troupe_trainer *handle, troupe_tensor_state state,
                                                size_t *count)
{
    struct hook_call *call = hook_call_of(handle);
    size_t array;
    *count = 0;
    if (call->hook != TROUPE_ID_on_after_optimizer_step)
        call_result_fail(&call->result, "troupe_state_parts is for on_after_optimizer_step");
    if (call->result.failed || !hook_call_find_array(call, state, &array))
        return NULL;

    const struct shard_store *store = &replica_of(handle)->store;
    struct state_parts *parts = &call->parts[state];
    for (size_t i = 0, shards = parts->items ? 0 : store->shard_count; i < shards; i++)
        list_parts(store, store->shards[i].index, array, parts);
    *count = parts->count;
    return parts->items;
}

void trainer_api_add_tensors(troupe_trainer_api *api)
{
    api->tensor_name = get_tensor_name;
    api->tensor_size = get_tensor_size;
    api->tensor_shape = get_tensor_shape;
    api->tensor_is_frozen = is_frozen;
    api->read_parameter = read_parameter;
    api->write_parameter = write_parameter;
    api->swap_tensor_state = swap_tensor_state;
    api->gpu_stream = get_gpu_stream;
    api->parameter_slice = get_parameter_slice;
    api->gradient_slice = get_gradient_slice;
    api->lerp = lerp;
    api->state_parts = get_state_parts;
}
