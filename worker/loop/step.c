/* Weights and optimizer state change only after the step's last vote, which a worker joins only once it holds
 * every gradient that it will apply. */
#include "worker/loop/step.h"

#include "base/fault.h"
#include "rpc/proto/message.h"
#include "worker/callbacks/sync.h"
#include "worker/loop/parameters.h"
#include "worker/optim/loss_scale.h"
#include "worker/optim/schedule.h"
#include "worker/zero/exchange.h"

#include <inttypes.h>
#include <math.h>

/* The gradient */

static void load(struct fit_loop *loop, const struct micro_batch *micro_batch)
{
    const struct workload *workload = &loop->workload;
    struct order order =
        order_of_epoch(&workload->train, micro_batch->lane, workload->job, loop->view.run->state->epoch);
    pass_load(&loop->compute.pass, &workload->train, order, micro_batch->positions);
}

static enum status run_pass(struct fit_loop *loop, const struct micro_batch *micro_batch, struct error *err)
{
    struct pass *pass = &loop->compute.pass;
    profile_enter(&loop->profile, PHASE_DATA);
    load(loop, micro_batch);
    pass->loss_scale = (float)loss_scale_value(loop->view.run->state, loop->workload.job);

    profile_enter(&loop->profile, PHASE_FORWARD);
    enum status status = pass_forward(pass, micro_batch, loop->compute.vote.scores, err);
    profile_enter(&loop->profile, PHASE_BACKWARD);
    return status == STATUS_OK ? pass_backward(pass, err) : status;
}

static enum status compute_gradient(struct fit_loop *loop, struct error *err)
{
    const struct replica *replica = loop->compute.replica;
    const struct assignment *assignment = &loop->compute.assignment;

    /* With slots every round is a collective, so all keep pace with the busiest. */
    size_t rounds = size_max(1, replica->partition.slots > 0 ? assignment->most_passes : assignment->count);
    enum status status = STATUS_OK;
    pass_forget_parameters(&loop->compute.pass);
    for (size_t round = 0; status == STATUS_OK && round < rounds; round++) {
        gradients_begin_round(replica->gradients, round, rounds);
        if (round < assignment->count)
            status = run_pass(loop, &assignment->micro_batches[round], err);
        profile_enter(&loop->profile, PHASE_REDUCE);
        if (round >= assignment->count)
            status = pass_skip(&loop->compute.pass, true, err);
        if (status == STATUS_OK)
            status = gradients_end_round(replica->gradients, err);
    }

    FAULT_POINT("mirror");
    loop->compute.vote.ours->samples = (double)assignment->samples;
    return status == STATUS_OK
               ? gradients_send_to_holders(replica->gradients, &replica->store, &replica->group, err)
               : status;
}

/* A GPU is still busy with this step, so the next one's samples travel meanwhile. */
static void prefetch(struct fit_loop *loop, size_t batch)
{
    profile_enter(&loop->profile, PHASE_DATA);
    compute_assign(&loop->compute, &loop->workload.train, batch);
    if (loop->compute.assignment.count > 0)
        load(loop, &loop->compute.assignment.micro_batches[0]);
}

static enum status fire(struct fit_loop *loop, int hook, struct error *err)
{
    if (!callbacks_have(&loop->callbacks, hook))
        return STATUS_OK;
    profile_enter(&loop->profile, PHASE_CALLBACKS);
    return callbacks_fire(&loop->callbacks, hook, err);
}

static enum status refuse_exhausted_lane(struct fit_loop *loop, int64_t step, struct error *err)
{
    size_t lane = loop->compute.assignment.exhausted_lane;
    if (lane == SIZE_MAX || !loop->workload.job->join->throw_on_early_termination)
        return STATUS_OK;

    enum status status =
        sync_requests(&loop->callbacks, TROUPE_ID_on_train_batch_end, err); /* so all get here */
    if (status != STATUS_OK)
        return status;
    return error_set(
        err, STATUS_UNANIMOUS,
        "step %" PRId64 ": rank %zu ran out of data before the others, after the %zu samples of lane %zu "
        "(join.throw_on_early_termination)",
        step, lane % loop->compute.batching.world_size, loop->workload.train.lanes[lane].count, lane);
}

/* With the hooks before it and after it. */
static enum status reduce_gradient(struct fit_loop *loop, const StepRecord *step, struct error *err)
{
    size_t batch = (size_t)(step->step - 1 - step->epoch * loop->compute.batching.steps_per_epoch);
    compute_assign(&loop->compute, &loop->workload.train, batch);
    bool has_joined = loop->compute.assignment.samples == 0;

    uint64_t calls = loop->callbacks.call.number;
    enum status status = refuse_exhausted_lane(loop, step->step, err);
    if (status == STATUS_OK)
        status = fire(loop, TROUPE_ID_on_train_batch_start, err);
    if (status == STATUS_OK && parameters_await_changes(loop))
        status = parameters_change_first(loop, err);
    if (status == STATUS_OK && loop->callbacks.call.number > calls) /* in case their collectives differed */
        status = collective_fence(loop->compute.replica->group.collective, "the sum of the gradients", err);
    if (status == STATUS_OK)
        status = compute_gradient(loop, err);
    if (status != STATUS_OK)
        return status;
    prefetch(loop, batch + 1);

    status = fire(loop, has_joined ? TROUPE_ID_join_main : TROUPE_ID_join_step, err);
    return status == STATUS_OK ? fire(loop, TROUPE_ID_on_after_backward, err) : status;
}

/* The votes */

static void set_metric(RunState *run, const StepRecord *step, const char *name, double value)
{
    run_state_set_metric(run, name, value, step->step)->is_frequent = true;
}

static enum status read_tally(struct fit_loop *loop, StepRecord *step, struct error *err)
{
    const struct step_vote *vote = &loop->compute.vote;
    const JobSpec *job = loop->workload.job;
    RunState *run = loop->view.run;
    step->samples = (int64_t)vote->counts->samples;
    step->loss = vote->score.loss / vote->counts->samples / (double)sample_rows(&loop->workload.model.format);
    step->loss_scale = loss_scale_value(run->state, job);
    step->scaling_case = loss_scale_is_used(job) ? STEP_RECORD__SCALING_LOSS_SCALE : 0;
    step->grad_norm = isfinite(step->loss) ? sqrt(vote->squared_norm) / step->loss_scale : NAN;

    bool has_diverged = !isfinite(step->grad_norm) && !loss_scale_may_skip(run->state, job);
    if (has_diverged && mapped_files_check(&loop->workload.mapped_data, err) != STATUS_OK)
        return STATUS_FAILED;
    if (has_diverged)
        return error_set(err, STATUS_UNANIMOUS,
                         "step %" PRId64 ": the %s is not finite, so no worker took the step; "
                         "try a lower optimizer.lr, or data.normalize",
                         step->step, isfinite(step->loss) ? "gradient" : "loss");

    set_metric(run, step, "loss", step->loss);
    set_metric(run, step, "grad_norm", step->grad_norm);
    return STATUS_OK;
}

static enum status vote_on_step(struct fit_loop *loop, StepRecord *step, struct error *err)
{
    const struct gradients *gradients = loop->compute.replica->gradients;
    struct step_vote *vote = &loop->compute.vote;
    profile_enter(&loop->profile, PHASE_VOTE);
    gradients_add_squares(gradients, vote->squares);
    for (size_t tensor = 0; tensor < loop->workload.model.tensor_count; tensor++)
        vote->ours->users[tensor] = gradients_used(gradients, tensor);
    vote->ours->rates = (double)requests_count(&loop->callbacks.call.requests, REQUEST_RATE);

    enum status status = step_vote_hold(vote, loop->view.engine, err);
    return status == STATUS_OK ? read_tally(loop, step, err) : status;
}

/* If a callback has set a rate, or still may, the step needs a second vote. That also keeps a worker from
 * updating shared parameters that another's hook still reads. */
static enum status choose_rate(struct fit_loop *loop, StepRecord *step, struct error *err)
{
    const int hook = TROUPE_ID_on_before_optimizer_step;
    const JobSpec *job = loop->workload.job;
    double rate = schedule_base_rate(job, loop->view.run->state);
    enum status status = STATUS_OK;
    if (callbacks_have(&loop->callbacks, hook) || loop->compute.vote.counts->rates > 0) {
        elastic_keep_boundary(loop->view.engine);
        status = fire(loop, hook, err);
        if (status == STATUS_OK)
            status = sync_rate(&loop->callbacks, hook, &rate, err);
    }

    step->lr = rate * schedule_factor(job->schedule, step->step - 1, loop->compute.batching.total_steps);
    return status;
}

/* The update */

/* A step that overflowed is skipped, so it counts for no tensor. */
static enum status update(struct fit_loop *loop, const StepRecord *step, struct error *err)
{
    TrainerState *state = loop->view.run->state;
    const double *users = loop->compute.vote.counts->users;
    bool is_skipped = !isfinite(step->grad_norm);
    loss_scale_advance(state, loop->workload.job, is_skipped);
    for (size_t tensor = 0; !is_skipped && tensor < state->n_tensor_steps; tensor++)
        state->tensor_steps[tensor] += users[tensor] > 0;

    profile_enter(&loop->profile, PHASE_UPDATE);
    if (is_skipped)
        return STATUS_OK;
    optimizer_step(&loop->compute.optimizer,
                   &(struct update){step->lr, step->grad_norm, step->loss_scale, users, state->tensor_steps});

    /* It is part of the update, so every holder of a shard makes it exactly once. */
    if (!callbacks_have(&loop->callbacks, TROUPE_ID_on_after_optimizer_step))
        return STATUS_OK;
    profile_enter(&loop->profile, PHASE_CALLBACKS);
    return callbacks_fire_all_unnumbered(&loop->callbacks, TROUPE_ID_on_after_optimizer_step, err);
}

static void record_step(struct fit_loop *loop, StepRecord *step)
{
    RunState *run = loop->view.run;
    set_metric(run, step, "lr", step->lr);
    *MESSAGE_APPEND(run->state, epoch_losses) = step->loss;
    run->state->step = step->step;
    run->has_changed_weights = false;
    run->n_swapped = 0;

    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_STEP;
    record.step = step;
    run_state_record(run, loop->view.engine, loop->view.actor, &record);
}

enum status step_attempt(struct fit_loop *loop, struct error *err)
{
    StepRecord step = STEP_RECORD__INIT;
    step.step = loop->view.run->state->step + 1;
    step.epoch = loop->view.run->state->epoch;
    step.world_size = (int64_t)loop->compute.batching.world_size;
    profile_begin_step(&loop->profile, step.step);

    enum status status = reduce_gradient(loop, &step, err);
    if (status == STATUS_OK)
        status = vote_on_step(loop, &step, err);
    if (status == STATUS_OK)
        status = choose_rate(loop, &step, err);
    if (status == STATUS_OK && parameters_await_changes(loop)) {
        elastic_keep_boundary(loop->view.engine);
        status = parameters_change(loop, err);
    }
    if (status == STATUS_OK)
        status = update(loop, &step, err);
    if (status != STATUS_OK)
        return status;

    record_step(loop, &step);
    return parameters_refresh(loop, err);
}

/* A stop that a step's hook asks for must be known before the next step begins, which takes a vote. Jobs
 * without such hooks are spared it. */
enum status step_attempt_end(struct fit_loop *loop, struct error *err)
{
    const RunState *run = loop->view.run;
    profile_enter(&loop->profile, PHASE_CALLBACKS);
    enum status status = callbacks_fire(&loop->callbacks, TROUPE_ID_on_train_batch_end, err);
    if (status == STATUS_OK && (loop->callbacks.call.number > run->synced_calls || run->owes_sync))
        status = sync_requests(&loop->callbacks, TROUPE_ID_on_train_batch_end, err);
    profile_enter(&loop->profile, PHASE_BETWEEN);
    return status;
}
