/* One training step: backward, reduce, vote, update, gather. Weights and optimizer state change only
 * after the vote, which a worker joins only once it holds every gradient that it will apply. */
#include "base/fault.h"
#include "rpc/proto/message.h"
#include "worker/optim/schedule.h"
#include "worker/train/scaler.h"
#include "worker/train/trainer.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

static void load(struct trainer *trainer, const struct stint *stint)
{
    const struct workload *workload = &trainer->workload;
    struct order order =
        order_of_epoch(&workload->train, stint->lane, workload->job, trainer->course->state->epoch);
    pass_load(&trainer->station->pass, &workload->train, order, stint->positions);
}

static enum status run_stint(struct trainer *trainer, const struct stint *stint, struct error *err)
{
    struct station *station = trainer->station;
    profile_enter(&trainer->profile, PHASE_DATA);
    load(trainer, stint);
    station->pass.loss_scale = (float)scaler_value(trainer->course->state, &station->plan);

    profile_enter(&trainer->profile, PHASE_FORWARD);
    enum status status = pass_forward(&station->pass, stint, station->vote.scores, err);
    profile_enter(&trainer->profile, PHASE_BACKWARD);
    return status == STATUS_OK ? pass_backward(&station->pass, err) : status;
}

static enum status compute_gradient(struct trainer *trainer, struct error *err)
{
    struct station *station = trainer->station;
    const struct deal *deal = &station->deal;

    /* With slots every round is a collective, so all keep pace with the busiest. */
    size_t rounds = size_max(1, station->plan.slots > 0 ? deal->most_stints : deal->count);
    enum status status = STATUS_OK;
    for (size_t round = 0; status == STATUS_OK && round < rounds; round++) {
        gradients_begin_round(station->gradients, round, rounds);
        if (round < deal->count)
            status = run_stint(trainer, &deal->stints[round], err);
        profile_enter(&trainer->profile, PHASE_REDUCE);
        if (status == STATUS_OK)
            status = gradients_end_round(station->gradients, err);
    }

    FAULT_POINT("mirror");
    station->vote.cast->samples = (double)deal->samples;
    return status == STATUS_OK ? station_feed_mirrors(station, err) : status;
}

/* A GPU is still busy with this step, so the next one's samples travel meanwhile. */
static void prefetch(struct trainer *trainer, size_t batch)
{
    struct station *station = trainer->station;
    profile_enter(&trainer->profile, PHASE_DATA);
    deal_batch(&station->deal, &station->plan, &trainer->workload.train, batch, station->rank);
    if (station->deal.count > 0)
        load(trainer, &station->deal.stints[0]);
}

static enum status fire(struct trainer *trainer, int hook, struct error *err)
{
    if (!callbacks_have(trainer, hook))
        return STATUS_OK;
    profile_enter(&trainer->profile, PHASE_CALLBACKS);
    return callbacks_fire(trainer, hook, err);
}

static enum status fence(struct trainer *trainer, uint64_t calls_before, const char *purpose,
                         struct error *err)
{
    return trainer->hooks.call > calls_before ? collective_fence(trainer->station->group, purpose, err)
                                              : STATUS_OK;
}

static enum status refuse_dry_lane(struct trainer *trainer, struct error *err)
{
    const struct station *station = trainer->station;
    size_t lane = station->deal.dry_lane;
    if (lane == SIZE_MAX || !trainer->workload.job->join->throw_on_early_termination)
        return STATUS_OK;

    enum status status =
        trainer_agree(trainer, TROUPE_ID_on_train_batch_end, err); /* so that all get this far */
    if (status != STATUS_OK)
        return status;
    return error_set(err, STATUS_UNANIMOUS,
                     "step %" PRId64
                     ": rank %zu ran out of data before the others, after the %zu samples of lane %zu "
                     "(join.throw_on_early_termination)",
                     trainer_step_number(trainer), lane % station->plan.world_size,
                     trainer->workload.train.lanes[lane].count, lane);
}

static enum status reach_vote(struct trainer *trainer, struct error *err)
{
    struct station *station = trainer->station;
    size_t batch = course_batch(trainer->course, &station->plan, trainer_step_number(trainer));
    deal_batch(&station->deal, &station->plan, &trainer->workload.train, batch, station->rank);
    bool has_joined = station->deal.samples == 0;

    uint64_t calls = trainer->hooks.call;
    enum status status = refuse_dry_lane(trainer, err);
    if (status == STATUS_OK)
        status = fire(trainer, TROUPE_ID_on_train_batch_start, err);
    if (status == STATUS_OK)
        status = fence(trainer, calls, "the sum of the gradients", err);
    if (status == STATUS_OK)
        status = compute_gradient(trainer, err);
    if (status != STATUS_OK)
        return status;
    prefetch(trainer, batch + 1);

    calls = trainer->hooks.call;
    status = fire(trainer, has_joined ? TROUPE_ID_join_main : TROUPE_ID_join_step, err);
    if (status == STATUS_OK)
        status = fire(trainer, TROUPE_ID_on_after_backward, err);
    return status == STATUS_OK ? fence(trainer, calls, "the vote", err) : status;
}

static void set_metric(struct trainer *trainer, const char *name, double value)
{
    course_set_metric(trainer->course, name, value, trainer_step_number(trainer))->is_frequent = true;
}

static enum status vote_on_step(struct trainer *trainer, StepRecord *step, struct error *err)
{
    struct station *station = trainer->station;
    struct vote *vote = &station->vote;
    profile_enter(&trainer->profile, PHASE_VOTE);
    gradients_add_squares(station->gradients, vote->squares);
    for (size_t tensor = 0; tensor < trainer->workload.model.tensor_count; tensor++)
        vote->cast->users[tensor] = gradients_used(station->gradients, tensor);
    for (size_t i = 0; i < trainer->hooks.wishes.count; i++)
        vote->cast->rates += trainer->hooks.wishes.items[i].kind == WISH_RATE;

    enum status status = trainer_vote(trainer, err);
    if (status != STATUS_OK)
        return status;

    step->samples = (int64_t)vote->tally->samples;
    step->loss =
        vote->score.loss / vote->tally->samples / (double)sample_rows(&trainer->workload.model.format);
    step->loss_scale = scaler_value(trainer->course->state, &station->plan);
    step->scaling_case = station->plan.scales_loss ? STEP_RECORD__SCALING_LOSS_SCALE : 0;
    step->grad_norm = isfinite(step->loss) ? sqrt(vote->squared_norm) / step->loss_scale : NAN;
    bool has_diverged =
        !isfinite(step->grad_norm) && !scaler_may_skip(trainer->course->state, &station->plan);
    if (has_diverged && stamps_check(&trainer->workload.mapped_data, err) != STATUS_OK)
        return STATUS_FAILED;
    if (has_diverged)
        return error_set(err, STATUS_UNANIMOUS,
                         "step %" PRId64 ": the %s is not finite, so no worker took the step; "
                         "try a lower optimizer.lr, or data.normalize",
                         step->step, isfinite(step->loss) ? "gradient" : "loss");

    set_metric(trainer, "loss", step->loss);
    set_metric(trainer, "grad_norm", step->grad_norm);
    return STATUS_OK;
}

/* The wishes are only looked at here, and granted after the step. Meeting also keeps a worker from updating
 * shared parameters that another's hook still reads. */
static enum status settle_rate(struct trainer *trainer, StepRecord *step, struct error *err)
{
    const int hook = TROUPE_ID_on_before_optimizer_step;
    struct wishes all = {0};
    const struct wish *rate = NULL;
    enum status status = fire(trainer, hook, err);
    if (status == STATUS_OK && (callbacks_have(trainer, hook) || trainer->station->vote.tally->rates > 0))
        status = trainer_hear_wishes(trainer, hook, &all, err);
    if (status == STATUS_OK)
        status = wishes_find_rate(&all, &rate, err);

    const JobSpec *job = trainer->workload.job;
    step->lr = (rate ? rate->value : course_rate(trainer->course, job)) *
               schedule_factor(job->schedule, step->step - 1, trainer->station->plan.total_steps);
    wishes_free(&all);
    return status == STATUS_OK ? guest_tune(&trainer->workload.cargo, trainer->param_groups, err) : status;
}

void station_update(struct station *station, const Course *course)
{
    optimizer_step(&station->optimizer,
                   &(struct update){course->rate, course->norm, course->loss_scale, course->users,
                                    course->state->tensor_steps,
                                    (const struct param_group *)course->param_groups,
                                    course->n_param_groups * sizeof(double) / sizeof(struct param_group)});
}

/* With several groups of parameters, the step reports the first one's rate. */
static void keep_tunings(struct trainer *trainer, StepRecord *step)
{
    Course *course = trainer->course;
    size_t bytes = trainer->workload.cargo.group_count * sizeof *trainer->param_groups;
    if (bytes == 0)
        return;
    course->param_groups = memcpy(memory_resize(course->param_groups, bytes), trainer->param_groups, bytes);
    course->n_param_groups = bytes / sizeof *course->param_groups;
    step->lr *= trainer->param_groups[0].rate_factor;
}

static void commit(struct trainer *trainer, StepRecord *step)
{
    Course *course = trainer->course;
    course->updated_in = trainer->station->generation;
    course->rate = step->lr;
    keep_tunings(trainer, step);
    set_metric(trainer, "lr", step->lr);
    course->norm = step->grad_norm;
    course->loss_scale = step->loss_scale;
    bool is_skipped = !isfinite(step->grad_norm);
    scaler_advance(course->state, &trainer->station->plan, is_skipped);
    for (size_t tensor = 0; tensor < course->n_users; tensor++) {
        course->users[tensor] = is_skipped ? 0 : trainer->station->vote.tally->users[tensor];
        course->state->tensor_steps[tensor] += course->users[tensor] > 0;
    }
    course->state->step++;
    *MESSAGE_APPEND(course->state, epoch_losses) = step->loss;
    trainer_complete_stage(trainer);

    profile_enter(&trainer->profile, PHASE_UPDATE);
    station_update(trainer->station, course);
    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_STEP;
    record.step = step;
    trainer_record(trainer, &record);
}

enum status trainer_step(struct trainer *trainer, struct error *err)
{
    StepRecord step = STEP_RECORD__INIT;
    step.step = trainer_step_number(trainer);
    step.epoch = trainer->course->state->epoch;
    step.world_size = (int64_t)trainer->station->plan.world_size;
    profile_begin_step(&trainer->profile, step.step);

    enum status status = reach_vote(trainer, err);
    if (status == STATUS_OK)
        status = vote_on_step(trainer, &step, err);
    if (status == STATUS_OK)
        status = settle_rate(trainer, &step, err);
    if (status != STATUS_OK)
        return status;

    commit(trainer, &step);
    profile_enter(&trainer->profile, PHASE_GATHER);
    return station_gather(trainer->station, err);
}

/* A stop that a step's hook asks for must be known before the next step begins, which takes a meeting. Jobs
 * without such hooks are spared it. */
enum status trainer_end_batch(struct trainer *trainer, struct error *err)
{
    profile_enter(&trainer->profile, PHASE_CALLBACKS);
    enum status status = callbacks_fire(trainer, TROUPE_ID_on_train_batch_end, err);
    if (status == STATUS_OK &&
        (trainer->hooks.call > trainer->course->agreed_calls || trainer->course->owes_agreement))
        status = trainer_agree(trainer, TROUPE_ID_on_train_batch_end, err);
    if (status == STATUS_OK)
        trainer_complete_stage(trainer);
    profile_enter(&trainer->profile, PHASE_BETWEEN);
    return status;
}
