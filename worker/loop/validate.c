#include "worker/loop/validate.h"

#include "worker/callbacks/sync.h"

struct totals {
    struct score score;
    double samples;
};

static enum status score_micro_batch(struct fit_loop *loop, const struct micro_batch *micro_batch,
                                     struct error *err)
{
    const struct dataset *data = &loop->workload.val;
    profile_enter(&loop->profile, PHASE_VALIDATION);
    pass_load(&loop->compute.pass, data, (struct order){.lane = data->lanes[0]}, micro_batch->positions);
    return pass_forward(&loop->compute.pass, micro_batch, loop->compute.vote.scores, err);
}

/* A worker that has been asked to stop computes no more: the vote will discard the result. */
static enum status score_batch(struct fit_loop *loop, size_t batch, struct error *err)
{
    struct compute *compute = &loop->compute;
    compute_assign(compute, &loop->workload.val, batch);
    compute->vote.ours->samples += (double)compute->assignment.samples;

    enum status status = collective_status(compute->replica->group.collective, err);
    if (status == STATUS_OK)
        status = callbacks_fire(&loop->callbacks, TROUPE_ID_on_validation_batch_start, err);
    for (size_t i = 0; status == STATUS_OK && i < compute->assignment.most_passes; i++)
        status = i < compute->assignment.count && !elastic_wants_to_stop(loop->view.engine)
                     ? score_micro_batch(loop, &compute->assignment.micro_batches[i], err)
                     : pass_skip(&compute->pass, false, err);
    return status == STATUS_OK ? callbacks_fire(&loop->callbacks, TROUPE_ID_on_validation_batch_end, err)
                               : status;
}

static bool have_hooks_fired(const struct fit_loop *loop)
{
    return loop->callbacks.call.number > loop->view.run->calls;
}

/* Sums what the workers have scored since the last such vote. */
static enum status add_up(struct fit_loop *loop, bool is_last_batch, struct totals *totals, struct error *err)
{
    struct elastic *engine = loop->view.engine;
    struct step_vote *vote = &loop->compute.vote;
    enum status status = step_vote_hold(vote, engine, err);
    if (status != STATUS_OK)
        return status;

    if (!is_last_batch || have_hooks_fired(loop) || elastic_is_interrupted(engine))
        elastic_keep_boundary(engine);
    totals->score.loss += vote->score.loss;
    totals->score.correct += vote->score.correct;
    totals->samples += vote->counts->samples;
    return elastic_is_interrupted(engine) ? STATUS_RETRY : STATUS_OK; /* the job then ends at the boundary */
}

static void record_result(struct fit_loop *loop, const struct totals *totals)
{
    const struct sample_format *format = &loop->workload.model.format;
    RunState *run = loop->view.run;
    ValidationRecord validation = VALIDATION_RECORD__INIT;
    validation.step = run->state->step;
    validation.epoch = run->state->epoch;
    validation.samples = (int64_t)totals->samples;

    double rows = totals->samples * (double)sample_rows(format);
    validation.val_loss = totals->score.loss / rows;
    run_state_set_metric(run, "val_loss", validation.val_loss, validation.step)->is_frequent = false;
    if (format->has_classes) {
        validation.accuracy_case = VALIDATION_RECORD__ACCURACY_VAL_ACCURACY;
        validation.val_accuracy = totals->score.correct / rows;
        run_state_set_metric(run, "val_accuracy", validation.val_accuracy, validation.step)->is_frequent =
            false;
    }

    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_VALIDATION;
    record.validation = &validation;
    run_state_record(run, loop->view.engine, loop->view.actor, &record);
}

/* Workers add up their own scores, and vote only at the end, or in exact mode after each batch. */
enum status validate_attempt(struct fit_loop *loop, struct error *err)
{
    size_t batches = divide_up(loop->workload.val.samples, loop->compute.batching.batch_size);
    struct totals totals = {0};
    enum status status = STATUS_OK;
    pass_forget_parameters(&loop->compute.pass);
    for (size_t batch = 0; status == STATUS_OK && batch < batches; batch++) {
        status = score_batch(loop, batch, err);
        if (status == STATUS_OK && (loop->sharding.is_exact || batch + 1 == batches))
            status = add_up(loop, batch + 1 == batches, &totals, err);
    }
    profile_enter(&loop->profile, PHASE_BETWEEN);

    if (status == STATUS_OK && have_hooks_fired(loop))
        status = sync_requests(&loop->callbacks, TROUPE_ID_on_validation_batch_end, err);
    if (status == STATUS_OK)
        record_result(loop, &totals);
    return status;
}
