/* Stops training once an epoch's mean loss is below the option `loss`. */
#include <troupe/callback.h>

#include <math.h>
#include <stdlib.h>

static troupe_status create(void **self, troupe_options *options)
{
    double *target = *self = malloc(sizeof *target);
    if (!target)
        return troupe_fail(options, "out of memory");
    *target = troupe_option_number(options, "loss", 0.5, 0, INFINITY);
    return TROUPE_OK;
}

static troupe_status destroy(void *self)
{
    free(self);
    return TROUPE_OK;
}

static troupe_status judge(void *self, troupe_trainer *trainer, const troupe_outputs *outputs)
{
    const double *target = self;
    double mean = 0;
    for (uint64_t i = 0; i < outputs->count; i++)
        mean += outputs->losses[i] / (double)outputs->count;

    troupe_log(trainer, "epoch_loss", mean);
    if (mean < *target)
        troupe_request_stop(trainer);
    return TROUPE_OK;
}

TROUPE_CALLBACK("good_enough", TROUPE_HOOK(create, create), TROUPE_HOOK(destroy, destroy),
                TROUPE_HOOK(on_train_epoch_end, judge));
