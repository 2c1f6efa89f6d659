#include "worker/callbacks/stage.h"

#include <troupe/callback.h>

int stage_hook(enum stage stage)
{
    static const int hooks[] = {
        [STAGE_SETUP] = TROUPE_ID_setup,
        [STAGE_LOAD] = TROUPE_ID_on_load_checkpoint,
        [STAGE_MEMBERSHIP] = TROUPE_ID_on_membership_change,
        [STAGE_FIT_START] = TROUPE_ID_on_fit_start,
        [STAGE_TRAIN_START] = TROUPE_ID_on_train_start,
        [STAGE_EPOCH_START] = TROUPE_ID_on_train_epoch_start,
        [STAGE_JOIN_POST] = TROUPE_ID_join_post,
        [STAGE_VALIDATION_START] = TROUPE_ID_on_validation_start,
        [STAGE_VALIDATION_EPOCH_START] = TROUPE_ID_on_validation_epoch_start,
        [STAGE_VALIDATION_EPOCH_END] = TROUPE_ID_on_validation_epoch_end,
        [STAGE_VALIDATION_END] = TROUPE_ID_on_validation_end,
        [STAGE_EPOCH_END] = TROUPE_ID_on_train_epoch_end,
        [STAGE_TRAIN_END] = TROUPE_ID_on_train_end,
        [STAGE_FIT_END] = TROUPE_ID_on_fit_end,
        [STAGE_TEARDOWN] = TROUPE_ID_teardown,
    };
    return hooks[stage];
}
