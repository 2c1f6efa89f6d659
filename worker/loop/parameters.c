#include "worker/loop/parameters.h"

/* On NCCL, a callback would need it confirmed. */
static bool may_overlap(const struct fit_loop *loop)
{
    const struct replica *replica = loop->compute.replica;
    return !elastic_is_recovering(loop->view.engine) && partition_is_sharded(&replica->partition) &&
           !replica->partition.cuts_parameters && collective_overlaps(replica->group.collective) &&
           (loop->workload.callback_count == 0 || !collective_is_on_device(replica->group.collective));
}

static void start_gather(struct fit_loop *loop)
{
    const struct replica *replica = loop->compute.replica;
    if (!loop->sharding.update_rounds)
        parameters_take_own_weights(&replica->store);
    pending_gather_start(&loop->compute.pass.gather, &replica->store, replica->group.collective);
}

/* It has no vote, since the next step's confirms it. Only a callback could keep anything that it has read of
 * the parameters before that. */
static enum status gather(struct fit_loop *loop, struct error *err)
{
    struct elastic *engine = loop->view.engine;
    const struct replica *replica = loop->compute.replica;
    profile_enter(&loop->profile, PHASE_GATHER);
    if (may_overlap(loop)) {
        start_gather(loop);
        return STATUS_OK;
    }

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

/* Whether only a pass can read the parameters in the operation that is about to begin. */
static bool is_pass_next(const struct fit_loop *loop)
{
    const RunState *run = loop->view.run;
    const struct callbacks *callbacks = &loop->callbacks;
    if (run->stage != STAGE_STEP && run->stage != STAGE_BATCH_END)
        return false;

    bool will_save = run->wants_checkpoint || elastic_is_yielding(loop->view.engine);
    bool will_log = run->state->step % loop->workload.job->trainer->log_every == 0;
    return !(will_save && loop->workload.callback_count > 0) &&
           !(will_log && callbacks_have(callbacks, TROUPE_ID_on_log)) &&
           !callbacks_have(callbacks, TROUPE_ID_on_train_batch_start) &&
           !callbacks_have(callbacks, TROUPE_ID_on_train_batch_end);
}

void parameters_finish_gather(struct fit_loop *loop)
{
    struct pending_gather *gather = &loop->compute.pass.gather;
    if (gather->awaited < gather->last && !is_pass_next(loop)) {
        profile_enter(&loop->profile, PHASE_GATHER);
        pending_gather_finish(gather, &(struct error){0});
        profile_enter(&loop->profile, PHASE_BETWEEN);
    }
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
