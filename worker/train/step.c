/* One training step: backward, reduce, vote, update, gather. Weights and optimizer state change only
 * after the vote, which a worker joins only once it holds every gradient that it will apply. */
#include "base/memory.h"
#include "worker/optim/schedule.h"
#include "worker/train/trainer.h"

#include <inttypes.h>
#include <math.h>

static struct range micro_batch(const struct trainer *trainer, struct range batch, size_t round)
{
    struct range share = plan_share(trainer->plan, batch, trainer->rank);
    size_t size = trainer->plan->micro_batch_size;
    return range_overlap(share, (struct range){share.first + round * size, size});
}

static void load(struct trainer *trainer, struct range positions)
{
    const struct workload *workload = trainer->plan->workload;
    if (positions.count > 0)
        pass_load(&trainer->pass, &workload->train, order_of_epoch(workload->job, trainer->epoch), positions);
    profile_mark(&trainer->profile, PHASE_DATA);
}

static enum status run_micro_batch(struct trainer *trainer, struct range positions, size_t batch_samples,
                                   struct error *err)
{
    load(trainer, positions);
    enum status status = pass_forward(&trainer->pass, batch_samples, err);
    profile_mark(&trainer->profile, PHASE_FORWARD);
    if (status == STATUS_OK)
        status = pass_backward(&trainer->pass, err);
    profile_mark(&trainer->profile, PHASE_BACKWARD);
    return status;
}

static enum status compute_gradient(struct trainer *trainer, struct range batch, struct error *err)
{
    const struct plan *plan = trainer->plan;
    struct range share = plan_share(plan, batch, trainer->rank);

    /* At stage 2 every round is a collective, so all keep pace with rank 0, whose share is the largest. */
    size_t paced = plan->zero_stage == 2 ? plan_share(plan, batch, 0).count : share.count;
    size_t rounds = size_max(1, divide_up(paced, plan->micro_batch_size));

    enum status status = STATUS_OK;
    for (size_t round = 0; status == STATUS_OK && round < rounds; round++) {
        struct range positions = micro_batch(trainer, batch, round);
        gradients_begin_round(trainer->gradients, round, rounds);
        if (positions.count > 0)
            status = run_micro_batch(trainer, positions, batch.count, err);
        if (status == STATUS_OK)
            status = gradients_end_round(trainer->gradients, err);
        profile_mark(&trainer->profile, PHASE_REDUCE);
    }

    trainer->vote.cast->samples = (double)share.count;
    return status;
}

static enum status vote_on_step(struct trainer *trainer, StepRecord *step, struct error *err)
{
    struct vote *vote = &trainer->vote;
    gradients_add_squares(trainer->gradients, &vote->on_device->squared_norm);
    for (size_t tensor = 0; tensor < trainer->plan->workload->model.tensor_count; tensor++)
        vote->cast->users[tensor] = gradients_used(trainer->gradients, tensor);

    enum status status = vote_hold(vote, err);
    profile_mark(&trainer->profile, PHASE_VOTE);
    if (status != STATUS_OK)
        return status;

    step->samples = (int64_t)vote->tally->samples;
    step->loss = vote->tally->score.loss / vote->tally->samples;
    step->grad_norm = sqrt(vote->tally->squared_norm);
    if (!isfinite(step->loss) || !isfinite(step->grad_norm))
        return error_set(err, STATUS_FAILED,
                         "step %" PRId64 ": the %s is not finite, so no worker took the step; "
                         "try a lower optimizer.lr, or data.normalize",
                         step->step, isfinite(step->loss) ? "gradient" : "loss");

    trainer->loss = *APPEND(trainer->epoch_losses, trainer->epoch_steps) = step->loss;
    return STATUS_OK;
}

static enum status apply(struct trainer *trainer, const StepRecord *step, struct error *err)
{
    optimizer_step(trainer->optimizer, step->lr, step->grad_norm, trainer->vote.tally->users);
    profile_mark(&trainer->profile, PHASE_UPDATE);

    enum status status = weights_gather(trainer, err);
    profile_mark(&trainer->profile, PHASE_GATHER);
    return status;
}

static enum status fire(struct trainer *trainer, int hook, struct error *err)
{
    enum status status = callbacks_fire(trainer, hook, err);
    profile_mark(&trainer->profile, PHASE_CALLBACKS);
    return status;
}

/* A stop that a step's hook asks for must be known before the next step begins, which takes a second
 * vote. Jobs without such hooks are spared it. */
static enum status conclude(struct trainer *trainer, StepRecord *step, struct error *err)
{
    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_STEP;
    record.step = step;
    if (trainer->rank == 0)
        actor_publish(trainer->actor, &record);

    bool has_hooks = false;
    for (int hook = TROUPE_ID_on_train_batch_start; hook <= TROUPE_ID_on_train_batch_end; hook++)
        has_hooks |= callbacks_have(trainer, hook);

    enum status status = callbacks_fire(trainer, TROUPE_ID_on_train_batch_end, err);
    if (status == STATUS_OK && has_hooks)
        status = trainer_agree(trainer, err);
    profile_mark(&trainer->profile, PHASE_CALLBACKS);
    return status;
}

enum status trainer_step(struct trainer *trainer, size_t index, struct error *err)
{
    const struct plan *plan = trainer->plan;
    StepRecord step = STEP_RECORD__INIT;
    step.lr = schedule_rate(plan->workload->job, trainer->step, plan->total_steps);
    step.step = ++trainer->step;
    step.epoch = trainer->epoch;
    step.world_size = (int64_t)plan->layout.world_size;
    profile_resume(&trainer->profile);

    enum status status = fire(trainer, TROUPE_ID_on_train_batch_start, err);
    if (status == STATUS_OK)
        status = compute_gradient(trainer, plan_batch(plan, &plan->workload->train, index), err);
    if (status ==
        STATUS_OK) /* a GPU is still busy with this step, so the next one's samples travel meanwhile */
        load(trainer, micro_batch(trainer, plan_batch(plan, &plan->workload->train, index + 1), 0));
    if (status == STATUS_OK)
        status = fire(trainer, TROUPE_ID_on_after_backward, err);
    if (status == STATUS_OK)
        status = vote_on_step(trainer, &step, err);
    if (status == STATUS_OK)
        status = fire(trainer, TROUPE_ID_on_before_optimizer_step, err);
    if (status == STATUS_OK)
        status = apply(trainer, &step, err);
    return status == STATUS_OK ? conclude(trainer, &step, err) : status;
}
