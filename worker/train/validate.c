/* Validation: every sample once, in batches that are split as training's are. Workers add up their
 * own scores, and meet only at the end. */
#include "worker/train/trainer.h"

static enum status score_batch(struct trainer *trainer, struct range batch, struct error *err)
{
    const struct plan *plan = trainer->plan;
    struct range share = plan_share(plan, batch, trainer->rank);
    trainer->vote.cast->samples += (double)share.count;

    enum status status = callbacks_fire(trainer, TROUPE_ID_on_validation_batch_start, err);
    for (size_t done = 0; status == STATUS_OK && done < share.count; done += plan->micro_batch_size) {
        struct range positions = {share.first + done, size_min(plan->micro_batch_size, share.count - done)};
        pass_load(&trainer->pass, &plan->workload->val, (struct order){0}, positions);
        status = pass_forward(&trainer->pass, batch.count, err);
    }
    return status == STATUS_OK ? callbacks_fire(trainer, TROUPE_ID_on_validation_batch_end, err) : status;
}

static void publish(const struct trainer *trainer)
{
    const struct ballot *tally = trainer->vote.tally;
    ValidationRecord validation = VALIDATION_RECORD__INIT;
    validation.step = trainer->step;
    validation.epoch = trainer->epoch;
    validation.samples = (int64_t)tally->samples;
    validation.val_loss = tally->score.loss / tally->samples;
    if (trainer->plan->workload->model.format.has_classes) {
        validation.accuracy_case = VALIDATION_RECORD__ACCURACY_VAL_ACCURACY;
        validation.val_accuracy = tally->score.correct / tally->samples;
    }

    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_VALIDATION;
    record.validation = &validation;
    actor_publish(trainer->actor, &record);
}

enum status trainer_validate(struct trainer *trainer, struct error *err)
{
    const struct plan *plan = trainer->plan;
    const struct dataset *data = &plan->workload->val;

    enum status status = callbacks_fire(trainer, TROUPE_ID_on_validation_start, err);
    if (status == STATUS_OK)
        status = callbacks_fire(trainer, TROUPE_ID_on_validation_epoch_start, err);
    for (size_t index = 0; status == STATUS_OK && index < divide_up(data->samples, plan->batch_size); index++)
        status = score_batch(trainer, plan_batch(plan, data, index), err);
    if (status == STATUS_OK)
        status = trainer_agree(trainer, err);
    if (status != STATUS_OK)
        return status;

    if (trainer->rank == 0)
        publish(trainer);
    status = callbacks_fire(trainer, TROUPE_ID_on_validation_epoch_end, err);
    return status == STATUS_OK ? callbacks_fire(trainer, TROUPE_ID_on_validation_end, err) : status;
}
