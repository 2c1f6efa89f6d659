/* Validation: every sample once, in batches that are split by sample. Workers add up their own scores, and
 * meet only at the end, or in exact mode after each batch. */
#include "worker/train/trainer.h"

struct totals {
    struct score score;
    double samples;
};

/* A worker that is summoned away computes no more: the vote will discard the result. */
static enum status score_batch(struct trainer *trainer, size_t batch, struct error *err)
{
    struct station *station = trainer->station;
    const struct dataset *data = &trainer->workload.val;
    deal_batch(&station->deal, &station->plan, data, batch, station->rank);
    station->vote.cast->samples += (double)station->deal.samples;

    enum status status = collective_wait(station->group, 0, err); /* notices an abort */
    if (status == STATUS_OK)
        status = callbacks_fire(trainer, TROUPE_ID_on_validation_batch_start, err);
    for (size_t i = 0; status == STATUS_OK && i < station->deal.count && !trainer->stop_request.interrupt;
         i++) {
        const struct stint *stint = &station->deal.stints[i];
        profile_enter(&trainer->profile, PHASE_VALIDATION);
        pass_load(&station->pass, data, (struct order){.lane = data->lanes[0]}, stint->positions);
        status = pass_forward(&station->pass, stint, station->vote.scores, err);
    }
    return status == STATUS_OK ? callbacks_fire(trainer, TROUPE_ID_on_validation_batch_end, err) : status;
}

static bool has_called(const struct trainer *trainer)
{
    return trainer->hooks.call > trainer->course->calls;
}

static enum status add_up(struct trainer *trainer, struct totals *totals, struct error *err)
{
    const struct vote *vote = &trainer->station->vote;
    enum status status =
        has_called(trainer) ? collective_fence(trainer->station->group, "the vote", err) : STATUS_OK;
    if (status == STATUS_OK)
        status = trainer_vote(trainer, err);
    totals->score.loss += vote->score.loss;
    totals->score.correct += vote->score.correct;
    totals->samples += vote->tally->samples;
    return status;
}

static void record_result(struct trainer *trainer, const struct totals *totals)
{
    ValidationRecord validation = VALIDATION_RECORD__INIT;
    validation.step = trainer->course->state->step;
    validation.epoch = trainer->course->state->epoch;
    validation.samples = (int64_t)totals->samples;
    double rows = totals->samples * (double)sample_rows(&trainer->workload.model.format);
    validation.val_loss = totals->score.loss / rows;
    course_set_metric(trainer->course, "val_loss", validation.val_loss, validation.step)->is_frequent = false;
    if (trainer->workload.model.format.has_classes) {
        validation.accuracy_case = VALIDATION_RECORD__ACCURACY_VAL_ACCURACY;
        validation.val_accuracy = totals->score.correct / rows;
        course_set_metric(trainer->course, "val_accuracy", validation.val_accuracy, validation.step)
            ->is_frequent = false;
    }

    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_VALIDATION;
    record.validation = &validation;
    trainer_record(trainer, &record);
}

enum status trainer_validate(struct trainer *trainer, struct error *err)
{
    const struct plan *plan = &trainer->station->plan;
    size_t batches = divide_up(trainer->workload.val.samples, plan->batch_size);
    struct totals totals = {0};

    enum status status = STATUS_OK;
    for (size_t batch = 0; status == STATUS_OK && batch < batches && !trainer->is_interrupted; batch++) {
        status = score_batch(trainer, batch, err);
        if (status == STATUS_OK && (plan->is_exact || batch + 1 == batches))
            status = add_up(trainer, &totals, err);
    }
    profile_enter(&trainer->profile, PHASE_BETWEEN);
    if (status != STATUS_OK || trainer->is_interrupted)
        return status;

    status = has_called(trainer) ? trainer_agree(trainer, TROUPE_ID_on_validation_batch_end, err) : STATUS_OK;
    if (status == STATUS_OK) {
        record_result(trainer, &totals);
        trainer_complete_stage(trainer);
    }
    return status;
}
