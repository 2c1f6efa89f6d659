/* Callback plugins: code that runs at fixed points of the training loop, on every worker.
 *
 *     static troupe_status report(void *self, troupe_trainer *trainer)
 *     {
 *         troupe_log(trainer, "my_rank", troupe_rank(trainer));
 *         return TROUPE_OK;
 *     }
 *
 *     TROUPE_CALLBACK("report", TROUPE_HOOK(on_train_epoch_end, report));
 *
 * Hooks fire in this order, on the training thread, and callbacks in the job file's order. Batch
 * hooks fire once per batch on every worker, even one whose share of the batch is empty.
 *
 *     setup, on_fit_start, on_train_start
 *     each epoch:
 *         on_train_epoch_start
 *         each step:
 *             on_train_batch_start
 *             on_after_backward           the gradient is summed over the workers
 *             on_before_optimizer_step    the step's loss is known
 *             on_train_batch_end          the weights are updated
 *         with validation data:
 *             on_validation_start, on_validation_epoch_start
 *             each batch: on_validation_batch_start, on_validation_batch_end
 *             on_validation_epoch_end, on_validation_end
 *         on_train_epoch_end              also when training stops inside the epoch
 *     on_train_end, on_fit_end, teardown
 *
 * When the job fails or is interrupted, on_exception and teardown fire in place of the rest. They
 * have a second to finish, and cannot log. */
#ifndef TROUPE_CALLBACK_H
#define TROUPE_CALLBACK_H

#include "plugin.h"

/* Defines the plugin: a name, then one or more TROUPE_HOOK()s. */
#define TROUPE_CALLBACK(name, ...) TROUPE_PLUGIN_("callback", troupe_outputs, name, __VA_ARGS__)

typedef struct troupe_trainer troupe_trainer;

/* What an epoch produced. The same on every worker. */
typedef struct troupe_outputs {
    const double *losses; /* of each of its steps */
    uint64_t count;
} troupe_outputs;

#define TROUPE_ARGS_TRAINER (void *, troupe_trainer *)
#define TROUPE_ARGS_OUTPUTS (void *, troupe_trainer *, const troupe_outputs *)
#define TROUPE_ARGS_MESSAGE (void *, troupe_trainer *, const char *)

#define TROUPE_FORMS_setup(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_fit_start(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_train_start(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_train_epoch_start(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_train_batch_start(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_after_backward(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_before_optimizer_step(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_train_batch_end(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_validation_start(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_validation_epoch_start(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_validation_batch_start(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_validation_batch_end(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_validation_epoch_end(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_validation_end(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_train_epoch_end(X, hook) X(hook, TRAINER) X(hook, OUTPUTS)
#define TROUPE_FORMS_on_train_end(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_fit_end(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_exception(X, hook) X(hook, MESSAGE)
#define TROUPE_FORMS_teardown(X, hook) X(hook, TRAINER)

/* clang-format off */
#define TROUPE_CALLBACK_HOOKS(X) \
    X(setup) X(on_fit_start) X(on_train_start) X(on_train_epoch_start) \
    X(on_train_batch_start) X(on_after_backward) X(on_before_optimizer_step) X(on_train_batch_end) \
    X(on_validation_start) X(on_validation_epoch_start) X(on_validation_batch_start) \
    X(on_validation_batch_end) X(on_validation_epoch_end) X(on_validation_end) \
    X(on_train_epoch_end) X(on_train_end) X(on_fit_end) X(on_exception) X(teardown)
/* clang-format on */

TROUPE_DECLARE_HOOKS_(TROUPE_CALLBACK_HOOKS)

typedef struct troupe_trainer_api {
    int (*rank)(troupe_trainer *);
    int (*world_size)(troupe_trainer *);
    int (*epoch)(troupe_trainer *);
    int64_t (*step)(troupe_trainer *);
    double (*loss)(troupe_trainer *);
    uint64_t (*peak_memory)(troupe_trainer *);
    void (*log)(troupe_trainer *, const char *, double);
    void (*request_stop)(troupe_trainer *);
} troupe_trainer_api;

struct troupe_trainer {
    troupe_call call;
    const troupe_trainer_api *api;
};

static inline int troupe_rank(troupe_trainer *trainer)
{
    return trainer->api->rank(trainer);
}

static inline int troupe_world_size(troupe_trainer *trainer)
{
    return trainer->api->world_size(trainer);
}

/* Counts from 0. */
static inline int troupe_epoch(troupe_trainer *trainer)
{
    return trainer->api->epoch(trainer);
}

/* Counts from 1, as events do: the step under way in a step's hooks, elsewhere the last one taken. */
static inline int64_t troupe_step(troupe_trainer *trainer)
{
    return trainer->api->step(trainer);
}

/* The mean loss of the latest step, over all workers. NaN before the first. */
static inline double troupe_loss(troupe_trainer *trainer)
{
    return trainer->api->loss(trainer);
}

/* The most bytes that this worker has held on its device. */
static inline uint64_t troupe_peak_memory(troupe_trainer *trainer)
{
    return trainer->api->peak_memory(trainer);
}

/* Makes one `metric` event: the mean over the workers that log `name` here. A name is 1 to 63
 * bytes of UTF-8. */
static inline void troupe_log(troupe_trainer *trainer, const char *name, double value)
{
    trainer->api->log(trainer, name, value);
}

/* From any one worker: a step under way is finished, none begins another, and the job succeeds. */
static inline void troupe_request_stop(troupe_trainer *trainer)
{
    trainer->api->request_stop(trainer);
}

#endif
