/* The stock `best_model` callback: keeps the weights whose metric was best. */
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
    bool is_best = monitor->record.step == troupe_step(trainer) && monitor->record.epochs_since == 0;
    if (troupe_rank(trainer) == 0 && is_best)
        troupe_save_weights(trainer, monitor->file);
    return TROUPE_OK;
}

/* It returns once some worker has saved them, whoever is lost meanwhile. */
static troupe_status save_together(const char *file, troupe_trainer *trainer)
{
    double savers;
    int workers;
    do {
        workers = troupe_world_size(trainer);
        savers = troupe_rank(trainer) == 0;
        if (savers > 0)
            troupe_save_weights(trainer, file);
        if (troupe_all_reduce(trainer, &savers, 1, TROUPE_SUM) != TROUPE_OK)
            return TROUPE_FAILED;
    } while (savers == 0 && troupe_world_size(trainer) != workers);
    return TROUPE_OK;
}

/* A callback such as `ema` validates with other weights than it trains with. They are gone by the epoch's
 * end, so the record counts that as past, and nothing saves over them. */
static troupe_status end_validation(void *self, troupe_trainer *trainer)
{
    struct monitor *monitor = self;
    double value;
    if (!troupe_metric(trainer, monitor->name, &value) || !monitor_is_better(monitor, value))
        return TROUPE_OK;

    troupe_status status = save_together(monitor->file, trainer);
    if (status == TROUPE_OK)
        monitor->record = (struct record){monitor->sign * value, troupe_step(trainer), .epochs_since = 1};
    return status;
}

static troupe_status end_epoch(void *self, troupe_trainer *trainer, const troupe_outputs *outputs)
{
    if (outputs->count == 0)
        return TROUPE_OK;
    troupe_status status = monitor_update(self, trainer);
    return status == TROUPE_OK ? save_if_best(self, trainer) : status;
}

TROUPE_CALLBACK("best_model", TROUPE_HOOK(create, create),
                TROUPE_HOOK(on_validation_epoch_end, end_validation),
                TROUPE_HOOK(on_train_epoch_end, end_epoch), TROUPE_HOOK(on_membership_change, save_if_best),
                MONITOR_HOOKS);
