/* The order of epochs and hooks. Wherever a hook may have asked for a stop, the workers agree before
 * they take another step. */
#include "worker/train/trainer.h"

#include <stdlib.h>

static bool has_steps_left(const struct trainer *trainer)
{
    return !trainer->is_stopping && trainer->step < trainer->plan->total_steps;
}

static enum status fire_and_agree(struct trainer *trainer, int hook, struct error *err)
{
    enum status status = callbacks_fire(trainer, hook, err);
    return status == STATUS_OK ? trainer_agree(trainer, err) : status;
}

static enum status run_epoch(struct trainer *trainer, struct error *err)
{
    free(trainer->epoch_losses);
    trainer->epoch_losses = NULL;
    trainer->epoch_steps = 0;

    enum status status = fire_and_agree(trainer, TROUPE_ID_on_train_epoch_start, err);
    int64_t batch = 0;
    for (; status == STATUS_OK && batch < trainer->plan->steps_per_epoch && has_steps_left(trainer); batch++)
        status = trainer_step(trainer, (size_t)batch, err);

    if (status == STATUS_OK && batch > 0 && trainer->plan->workload->val.samples > 0)
        status = trainer_validate(trainer, err);
    return status == STATUS_OK ? fire_and_agree(trainer, TROUPE_ID_on_train_epoch_end, err) : status;
}

static enum status train(struct trainer *trainer, struct error *err)
{
    enum status status = callbacks_fire(trainer, TROUPE_ID_setup, err);
    if (status == STATUS_OK)
        status = callbacks_fire(trainer, TROUPE_ID_on_fit_start, err);
    if (status == STATUS_OK)
        status = fire_and_agree(trainer, TROUPE_ID_on_train_start, err);

    for (int64_t epoch = 0; status == STATUS_OK && has_steps_left(trainer); epoch++) {
        trainer->epoch = epoch;
        status = run_epoch(trainer, err);
    }

    /* All wait for the weights to be saved, so that a failure in the last hooks loses nothing. */
    if (status == STATUS_OK)
        status = weights_save(trainer, err);
    if (status == STATUS_OK)
        status = trainer_agree(trainer, err);
    if (status == STATUS_OK)
        status = fire_and_agree(trainer, TROUPE_ID_on_train_end, err);
    return status == STATUS_OK ? fire_and_agree(trainer, TROUPE_ID_on_fit_end, err) : status;
}

enum status trainer_fit(struct trainer *trainer, struct error *err)
{
    enum status status = train(trainer, err);
    if (status != STATUS_OK) {
        callbacks_fire_failure(trainer, err->message);
        return status;
    }

    profile_publish(&trainer->profile, trainer->rank, trainer->step, trainer->actor);
    return fire_and_agree(trainer, TROUPE_ID_teardown, err);
}
