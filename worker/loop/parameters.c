#include "worker/loop/parameters.h"

/* It has no vote, since the next step's confirms it. Only a callback could keep anything that it has read of
 * the parameters before that. */
static enum status gather(struct fit_loop *loop, struct error *err)
{
    struct elastic *engine = loop->view.engine;
    const struct replica *replica = loop->compute.replica;
    profile_enter(&loop->profile, PHASE_GATHER);
    enum status status = elastic_gather(engine, err);
    if (loop->workload.callback_count == 0 || !partition_is_sharded(&replica->partition) ||
        replica->partition.cuts_parameters || !collective_is_on_device(replica->group.collective))
        return status;

    /* Survivors who are on their way to a reshard are not all here. */
    bool is_recovering = elastic_is_recovering(engine);
    if (status == STATUS_OK && !is_recovering)
        status = collective_fence(replica->group.collective, "the gathering of the parameters", err);
    loop->view.has_spoilt_parameters = status != STATUS_OK || is_recovering;
    return status;
}

enum status parameters_refresh(struct fit_loop *loop, struct error *err)
{
    enum status status = gather(loop, err);
    return status == STATUS_BROKEN ? STATUS_OK : status;
}

enum status parameters_change(struct fit_loop *loop, struct error *err)
{
    struct hook_call *call = &loop->callbacks.call;
    profile_enter(&loop->profile, PHASE_VOTE);
    return weight_changes_apply(&call->changes, call->number, loop->view.engine, loop->view.run, err);
}

enum status parameters_change_first(struct fit_loop *loop, struct error *err)
{
    enum status status = parameters_change(loop, err);
    if (status != STATUS_OK)
        return status;

    loop->view.run->ticks++;
    loop->callbacks.call.number = loop->view.run->calls;
    status = parameters_refresh(loop, err);
    profile_enter(&loop->profile, PHASE_BETWEEN);
    return status == STATUS_OK ? STATUS_RETRY : status;
}
