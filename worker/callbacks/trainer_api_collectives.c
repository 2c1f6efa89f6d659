/* Answers the calls that <troupe/trainer.h> lists under "Collectives". They are part of the attempt in which
 * their hook fires, so if a worker is lost they fail, and the hook fires again. */
#include "rpc/job/outputs.h"
#include "worker/callbacks/hook_call.h"
#include "worker/optim/loss_scale.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* `function` goes into what the ranks must agree on. */
static troupe_status run_collective(troupe_trainer *handle, const char *function, struct operation operation)
{
    struct hook_call *call = hook_call_of(handle);
    if (hook_call_is_local(call) || call->scope == SCOPE_NONE)
        call_result_fail(&call->result, "this hook may not call %s", function);
    if (call->result.failed)
        return TROUPE_FAILED;
    if (call->scope == SCOPE_CATCHING_UP)
        return TROUPE_OK;

    char purpose[256];
    hook_call_describe(call, function, purpose, sizeof purpose);
    operation.is_on_host = true;
    operation.purpose = purpose;
    operation.sequence_number = call->number;

    struct error err;
    enum status status = hook_call_serve_reads(call, &err);
    if (status == STATUS_OK)
        status = collective_run(elastic_group(call->view->engine)->collective, &operation, &err);
    return hook_call_note(call, status, &err);
}

static troupe_status reduce_to_extreme(troupe_trainer *handle, double *values, size_t count, bool is_least)
{
    size_t world = (size_t)troupe_world_size(handle);
    double *all = memory_new(count * world, sizeof *all);
    for (size_t i = 0; i < count * world; i++)
        all[i] = values[i % count];

    troupe_status status =
        run_collective(handle, is_least ? "troupe_all_reduce (min)" : "troupe_all_reduce (max)",
                       (struct operation){OPERATION_ALL_GATHER, ITEM_DOUBLE, all, .count = count});
    for (size_t i = 0; status == TROUPE_OK && i < count * world; i++)
        if (i < count || isnan(all[i]) ||
            (is_least ? all[i] < values[i % count] : all[i] > values[i % count]))
            values[i % count] = all[i];
    free(all);
    return status;
}

static troupe_status all_reduce(troupe_trainer *handle, double *values, size_t count,
                                troupe_reduction reduction)
{
    if (reduction < TROUPE_SUM || reduction > TROUPE_MAX)
        return troupe_fail(handle,
                           "troupe_all_reduce needs TROUPE_SUM, TROUPE_MEAN, TROUPE_MIN or TROUPE_MAX");
    if (reduction >= TROUPE_MIN)
        return reduce_to_extreme(handle, values, count, reduction == TROUPE_MIN);

    troupe_status status = run_collective(
        handle, reduction == TROUPE_SUM ? "troupe_all_reduce (sum)" : "troupe_all_reduce (mean)",
        (struct operation){OPERATION_ALL_REDUCE, ITEM_DOUBLE, values, .count = count});
    bool divides =
        status == TROUPE_OK && reduction == TROUPE_MEAN && hook_call_of(handle)->scope == SCOPE_ALL;
    for (size_t i = 0; divides && i < count; i++)
        values[i] /= troupe_world_size(handle);
    return status;
}

static troupe_status broadcast(troupe_trainer *handle, void *bytes, size_t size, int root)
{
    if (root < 0 || root >= troupe_world_size(handle))
        return troupe_fail(handle, "troupe_broadcast from rank %d, of %d workers", root,
                           troupe_world_size(handle));
    return run_collective(
        handle, "troupe_broadcast",
        (struct operation){OPERATION_BROADCAST, ITEM_BYTE, bytes, .count = size, .root = root});
}

static troupe_status meet(troupe_trainer *handle, const char *function)
{
    return run_collective(handle, function,
                          (struct operation){OPERATION_ALL_REDUCE, ITEM_DOUBLE, &(double){0}, .count = 1});
}

static troupe_status barrier(troupe_trainer *handle)
{
    return meet(handle, "troupe_barrier");
}

/* Tensors */

/* Fills `values`. Each worker gives its own part, which lies at `source`, and zeros for the rest. */
static troupe_status gather_tensor(troupe_trainer *handle, const char *function, const char *name,
                                   const float *source, struct range ours, float *values)
{
    struct hook_call *call = hook_call_of(handle);
    struct device *device = call->view->device;
    size_t count = troupe_tensor_size(handle, name);
    struct error err;
    memset(values, 0, count * sizeof *values);
    if (ours.count > 0)
        hook_call_note(
            call,
            device->ops->download(device, values + ours.first, source, ours.count * sizeof *values, &err),
            &err);

    char purpose[96];
    snprintf(purpose, sizeof purpose, "%s (%.64s)", function, name);
    return run_collective(handle, purpose,
                          (struct operation){OPERATION_ALL_REDUCE, ITEM_FLOAT, values, .count = count});
}

static double loss_scale_of(const struct hook_call *call)
{
    return loss_scale_value(call->view->run->state, call->view->workload->job);
}

static troupe_status read_gradient(troupe_trainer *handle, const char *name, float *values, size_t count)
{
    struct hook_call *call = hook_call_of(handle);
    size_t tensor;
    if (!hook_call_has_gradient(call, "troupe_read_gradient") ||
        !hook_call_find_tensor(call, name, count, &tensor))
        return TROUPE_FAILED;

    const struct replica *replica = elastic_replica(call->view->engine);
    struct range ours = layout_owned(&replica->partition.layout, tensor, replica->group.rank);
    const float *source = ours.count > 0 ? gradients_summed(replica->gradients, tensor, ours.first) : NULL;
    troupe_status status = gather_tensor(handle, "troupe_read_gradient", name, source, ours, values);

    float scale = (float)loss_scale_of(call);
    for (size_t i = 0; i < count; i++)
        values[i] /= scale;
    return status;
}

static troupe_status take_norms(troupe_trainer *handle)
{
    struct hook_call *call = hook_call_of(handle);
    struct gradient_norms *norms = &call->norms;
    struct error err;
    hook_call_note(call, gradient_norms_measure(norms, elastic_replica(call->view->engine), &err), &err);
    troupe_status status = run_collective(
        handle, "troupe_gradient_norm",
        (struct operation){OPERATION_ALL_REDUCE, ITEM_DOUBLE, norms->sums, .count = norms->count});
    norms->are_known = status == TROUPE_OK;
    return status;
}

static troupe_status get_gradient_norm(troupe_trainer *handle, const char *name, double *norm)
{
    struct hook_call *call = hook_call_of(handle);
    struct range tensors = {0, name ? 1 : call->view->workload->model.tensor_count};
    if (!hook_call_has_gradient(call, "troupe_gradient_norm") ||
        (name && !hook_call_find_tensor(call, name, troupe_tensor_size(handle, name), &tensors.first)) ||
        (!call->norms.are_known && take_norms(handle) != TROUPE_OK))
        return TROUPE_FAILED;

    *norm = gradient_norms_of(&call->norms, tensors) / loss_scale_of(call);
    return TROUPE_OK;
}

static troupe_status read_tensor_state(troupe_trainer *handle, troupe_tensor_state state, const char *name,
                                       float *values, size_t count)
{
    struct hook_call *call = hook_call_of(handle);
    size_t array, tensor;
    if (!hook_call_find_array(call, state, &array) || !hook_call_find_tensor(call, name, count, &tensor) ||
        !hook_call_find_weights(call, &(struct weights_source){0}))
        return TROUPE_FAILED;

    const struct shard_store *store = &elastic_replica(call->view->engine)->store;
    struct range ours = partition_owned(store->partition, tensor, store->rank);
    size_t shard = partition_own_shard(store->partition, store->rank);
    const float *source = ours.count > 0 ? shard_store_at(store, shard, array, tensor, ours.first) : NULL;
    return gather_tensor(handle, "troupe_read_tensor_state", name, source, ours, values);
}

/* The first meeting names workers that do something else. The second fails if the sender is lost. */
static troupe_status save_tensor_state(troupe_trainer *handle, troupe_tensor_state state, const char *file)
{
    struct hook_call *call = hook_call_of(handle);
    const struct training_view *view = call->view;
    struct weights_source source;
    struct error err;
    size_t array;
    if (hook_call_note(call, output_check_name(file ? file : "", &err), &err) != TROUPE_OK ||
        !hook_call_find_array(call, state, &array) || !hook_call_find_weights(call, &source) ||
        meet(handle, "troupe_save_tensor_state") != TROUPE_OK)
        return TROUPE_FAILED;

    if (call->scope == SCOPE_ALL)
        hook_call_note(call, weights_send_array(&source, array, view->actor, file, &err), &err);
    return meet(handle, "troupe_save_tensor_state");
}

void trainer_api_add_collectives(troupe_trainer_api *api)
{
    api->all_reduce = all_reduce;
    api->broadcast = broadcast;
    api->barrier = barrier;
    api->read_gradient = read_gradient;
    api->gradient_norm = get_gradient_norm;
    api->read_tensor_state = read_tensor_state;
    api->save_tensor_state = save_tensor_state;
}
