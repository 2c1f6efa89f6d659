/* The stock `best_model` callback: keeps the weights of the epoch whose metric was best. */
#include "monitor.h"

static troupe_status create(void **self, troupe_options *options)
{
    troupe_status status = monitor_create(self, sizeof(struct monitor), options);
    if (status == TROUPE_OK)
        ((struct monitor *)*self)->file = troupe_option_file(options, "file", "best.safetensors");
    return status;
}

/* Also when the workers change: the one that was sending the file may be gone. */
static troupe_status save_if_best(void *self, troupe_trainer *trainer)
{
    const struct monitor *monitor = self;
    if (troupe_rank(trainer) == 0 && monitor->record.step == troupe_step(trainer))
        troupe_save_weights(trainer, monitor->file);
    return TROUPE_OK;
}

static troupe_status end_epoch(void *self, troupe_trainer *trainer, const troupe_outputs *outputs)
{
    if (outputs->count == 0)
        return TROUPE_OK;
    troupe_status status = monitor_update(self, trainer);
    return status == TROUPE_OK ? save_if_best(self, trainer) : status;
}

TROUPE_CALLBACK("best_model", TROUPE_HOOK(create, create), TROUPE_HOOK(on_train_epoch_end, end_epoch),
                TROUPE_HOOK(on_membership_change, save_if_best), MONITOR_HOOKS);
