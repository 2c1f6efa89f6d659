/* A callback with every hook of a step, each of which does nothing. */
#include <troupe/callback.h>

static troupe_status nothing(void *self, troupe_trainer *trainer)
{
    (void)self, (void)trainer;
    return TROUPE_OK;
}

TROUPE_CALLBACK("idle", TROUPE_HOOK(on_train_batch_start, nothing), TROUPE_HOOK(on_after_backward, nothing),
                TROUPE_HOOK(on_before_optimizer_step, nothing), TROUPE_HOOK(on_train_batch_end, nothing),
                TROUPE_HOOK(on_train_epoch_end, nothing));
