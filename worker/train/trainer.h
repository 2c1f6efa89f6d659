/* One worker's training state, and the parts of the loop that share it. Training thread only. */
#pragma once

#include "worker/actor/actor.h"
#include "worker/optim/optimizer.h"
#include "worker/train/metrics.h"
#include "worker/train/pass.h"
#include "worker/train/profile.h"
#include "worker/train/vote.h"

#include <troupe/callback.h>

struct trainer {
    /* Given, and borrowed. */
    const struct plan *plan;
    struct device *device;
    struct collective *group;
    struct actor *actor;
    size_t rank;

    float *parameters; /* flat, in device memory */
    struct gradients *gradients;
    struct optimizer *optimizer;
    struct pass pass;
    struct vote vote;
    struct profile profile;

    int64_t epoch, step; /* as troupe_epoch and troupe_step have them */
    double loss;         /* of the latest step */
    bool is_stopping;    /* as the workers have agreed */

    /* What callbacks see and leave. */
    troupe_trainer handle;
    struct verdict verdict;
    uint64_t hook_calls;
    struct metrics metrics;
    double *epoch_losses;
    size_t epoch_steps;
    bool wants_stop;
};

/* trainer.c. All workers open together. Closing accepts one that is half open. */
enum status trainer_open(struct trainer *trainer, struct error *err);
void trainer_close(struct trainer *trainer);

/* Holds a vote, then acts on what callbacks have asked for since the last: a stop, and metrics. */
enum status trainer_agree(struct trainer *trainer, struct error *err);

/* loop.c: the whole job. */
enum status trainer_fit(struct trainer *trainer, struct error *err);

/* step.c: the next training step, on batch `index` of the epoch. */
enum status trainer_step(struct trainer *trainer, size_t index, struct error *err);

/* validate.c: one pass over the validation data. */
enum status trainer_validate(struct trainer *trainer, struct error *err);

/* weights.c */
enum status weights_start(struct trainer *trainer, struct error *err);
enum status weights_gather(struct trainer *trainer,
                           struct error *err); /* every worker gets the others' shares */
enum status weights_save(struct trainer *trainer, struct error *err);

/* callbacks.c. `hook` is a TROUPE_ID_. */
void callbacks_open(struct trainer *trainer);
bool callbacks_have(const struct trainer *trainer, int hook);
enum status callbacks_fire(struct trainer *trainer, int hook, struct error *err);

/* Fires on_exception, then teardown. Their own failures are only logged. */
void callbacks_fire_failure(struct trainer *trainer, const char *message);
