/* A callback. <troupe/callback.h> lists the hooks, and <troupe/trainer.h> what they can call. */
#include <troupe/callback.h>

#include <stdlib.h>

struct state {
    double target;
};

static troupe_status create(void **self, troupe_options *options)
{
    struct state *state = *self = calloc(1, sizeof *state);
    if (!state)
        return troupe_fail(options, "out of memory");
    state->target = troupe_option_number(options, "target", 0.1, 0, 1e9);
    return TROUPE_OK;
}

static troupe_status destroy(void *self)
{
    free(self);
    return TROUPE_OK;
}

static troupe_status end_epoch(void *self, troupe_trainer *trainer)
{
    const struct state *state = self;
    troupe_log(trainer, "above_target", troupe_loss(trainer) - state->target);
    if (troupe_loss(trainer) < state->target)
        troupe_request_stop(trainer);
    return TROUPE_OK;
}

TROUPE_CALLBACK("@NAME@", TROUPE_HOOK(create, create), TROUPE_HOOK(destroy, destroy),
                TROUPE_HOOK(on_train_epoch_end, end_epoch));
