/* The stages of the built-in loop, as its callbacks see them. */
#pragma once

/* In the order of <troupe/callback.h>. */
enum stage {
    STAGE_SETUP,
    STAGE_LOAD,
    STAGE_MEMBERSHIP,
    STAGE_FIT_START,
    STAGE_TRAIN_START,
    STAGE_EPOCH_START,
    STAGE_STEP,
    STAGE_BATCH_END,
    STAGE_JOIN_POST,
    STAGE_VALIDATION_START,
    STAGE_VALIDATION_EPOCH_START,
    STAGE_VALIDATION,
    STAGE_VALIDATION_EPOCH_END,
    STAGE_VALIDATION_END,
    STAGE_EPOCH_END,
    STAGE_SAVE,
    STAGE_TRAIN_END,
    STAGE_FIT_END,
    STAGE_SAVE_AGAIN,
    STAGE_TEARDOWN,
};

/* The TROUPE_ID_ of the hook, for a stage that does nothing but fire one. */
int stage_hook(enum stage stage);
