/* Answers the calls that <troupe/trainer.h> lists under "Together". They are part of the attempt in which
 * their hook fires, so if a worker is lost they fail, and the hook fires again. */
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

    bool is_joinable = call->hook == TROUPE_ID_join_step || call->hook == TROUPE_ID_join_main;
    char purpose[256];
    snprintf(purpose, sizeof purpose, "%s of %s, hook %s", function, call->plugin->title.string,
             is_joinable ? "join_step or join_main" : call->plugin->kind->hooks[call->hook].name);
    operation.is_on_host = true;
    operation.purpose = purpose;
    operation.sequence_number = call->number;

    struct error err;
    return hook_call_note(
        call, collective_run(elastic_group(call->view->engine)->collective, &operation, &err), &err);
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

static troupe_status barrier(troupe_trainer *handle)
{
    return run_collective(handle, "troupe_barrier",
                          (struct operation){OPERATION_ALL_REDUCE, ITEM_DOUBLE, &(double){0}, .count = 1});
}

/* Each worker gives its own part, and zeros for the rest. */
static troupe_status read_gradient(troupe_trainer *handle, const char *name, float *values, size_t count)
{
    struct hook_call *call = hook_call_of(handle);
    const struct training_view *view = call->view;
    size_t tensor;
    if (call->hook < TROUPE_ID_join_step || call->hook > TROUPE_ID_on_before_optimizer_step)
        return troupe_fail(handle, "this hook may not call troupe_read_gradient");
    if (!hook_call_find_tensor(call, name, count, &tensor))
        return TROUPE_FAILED;

    struct error err;
    const struct replica *replica = elastic_replica(view->engine);
    struct range ours = layout_owned(&replica->partition.layout, tensor, replica->group.rank);
    memset(values, 0, count * sizeof *values);
    if (ours.count > 0)
        hook_call_note(call,
                       view->device->ops->download(view->device, values + ours.first,
                                                   gradients_summed(replica->gradients, tensor, ours.first),
                                                   ours.count * sizeof *values, &err),
                       &err);

    float scale = (float)loss_scale_value(view->run->state, view->workload->job);
    for (size_t i = 0; i < ours.count; i++)
        values[ours.first + i] /= scale;

    char function[96];
    snprintf(function, sizeof function, "troupe_read_gradient (%.64s)", name);
    return run_collective(handle, function,
                          (struct operation){OPERATION_ALL_REDUCE, ITEM_FLOAT, values, .count = count});
}

void trainer_api_add_collectives(troupe_trainer_api *api)
{
    api->all_reduce = all_reduce;
    api->broadcast = broadcast;
    api->barrier = barrier;
    api->read_gradient = read_gradient;
}
