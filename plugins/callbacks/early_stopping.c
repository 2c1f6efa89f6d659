/* The stock `early_stopping` callback: stops once a metric has not improved for `patience` epochs. */
#include "monitor.h"

#include <stdio.h>

struct stopper {
    struct monitor monitor;
    int64_t patience;
};

static troupe_status create(void **self, troupe_options *options)
{
    troupe_status status = monitor_create(self, sizeof(struct stopper), options);
    if (status == TROUPE_OK)
        ((struct stopper *)*self)->patience = troupe_option_integer(options, "patience", 3, 0, INT32_MAX);
    return status;
}

static troupe_status end_epoch(void *self, troupe_trainer *trainer, const troupe_outputs *outputs)
{
    struct stopper *stopper = self;
    const struct record *record = &stopper->monitor.record;
    troupe_status status = outputs->count > 0 ? monitor_update(&stopper->monitor, trainer) : TROUPE_OK;
    if (status != TROUPE_OK || record->epochs_since == 0 || record->epochs_since < stopper->patience)
        return status;

    troupe_request_stop(trainer);
    if (troupe_rank(trainer) == 0)
        printf("early_stopping: %s has not improved on %g since step %lld\n", stopper->monitor.name,
               stopper->monitor.sign * record->best, (long long)record->step);
    return TROUPE_OK;
}

TROUPE_CALLBACK("early_stopping", TROUPE_HOOK(create, create), TROUPE_HOOK(on_train_epoch_end, end_epoch),
                MONITOR_HOOKS);
