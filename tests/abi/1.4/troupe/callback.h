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
 * WHEN, AND WHERE. Hooks fire in this order, on the training thread of every worker, and callbacks in the
 * job file's order. Batch hooks fire once per batch, even on a worker that has no samples in it.
 *
 *     setup
 *     on_load_checkpoint                  if the job resumes
 *     on_membership_change                with every `membership` event, so first here
 *     on_fit_start, on_train_start
 *     each epoch:
 *         on_train_epoch_start            also when the job resumes inside the epoch
 *         each step:
 *             on_train_batch_start
 *             join_step, or join_main     see TROUPE_JOINABLE
 *             on_after_backward           the gradient is summed over the workers
 *             on_before_optimizer_step    the step's loss is known
 *             on_after_optimizer_step     for updating tensor state; not if the update was skipped
 *             on_train_batch_end          the weights are updated
 *         join_post
 *         with validation data:
 *             on_validation_start, on_validation_epoch_start
 *             each batch: on_validation_batch_start, on_validation_batch_end
 *             on_validation_epoch_end     the results are known
 *             on_validation_end
 *         on_train_epoch_end              also when training stops inside the epoch
 *     on_train_end, on_fit_end            model.safetensors is written, and again if these change the weights
 *     teardown
 *
 * Two more fire between those. on_save_checkpoint follows the step that is saved. If that step ends an epoch,
 * it follows on_train_epoch_end. on_log follows any step, validation or hook that produced metrics.
 *
 * When the job fails or is interrupted, on_exception and teardown fire in place of the rest, on the workers
 * that are still alive. They have a second to finish.
 *
 * WHAT THEY MAY CALL. Every hook may call all of <troupe/trainer.h>, except:
 *
 *     on_log, on_save_checkpoint and
 *     on_load_checkpoint                  no request, no collective, and no change of the weights
 *     on_exception, and the teardown
 *     that follows it                     the same: there, collectives fail, and the rest do nothing
 *     on_after_optimizer_step             as on_log, and it sees the weights only through troupe_state_parts
 *     on_membership_change and the
 *     batch hooks of a validation         no change of the weights
 *     teardown                            not troupe_request_checkpoint
 *     the calls about gradients           only in join_step, join_main and the two hooks after them
 *     troupe_save_state                   only in on_save_checkpoint
 *
 * WHETHER THEY FIRE AGAIN. When workers are lost or added, the survivors go on from where they were, perhaps
 * with new ranks. on_membership_change tells them. No other hook fires twice on a survivor, even if its step
 * is computed again.
 *
 * The exception is a hook whose collective failed because a worker was lost. That hook fires again on every
 * worker. A worker that had already finished it is first set back: its on_load_checkpoint gets the state of a
 * worker that had not.
 *
 * A worker that joins a running job catches up alone. It runs setup, on_fit_start, on_train_start, and the
 * start hooks of the epoch and the validation under way. In these, requests and changes of the weights do
 * nothing, and collectives leave their values unchanged. Its on_load_checkpoint then gets what
 * on_save_checkpoint saved on a survivor.
 *
 * When a job rolls back, its callbacks are torn down, destroyed and created again. They go through setup and
 * the start hooks, as in a job that resumes. The checkpoint already has what those did to the weights, so
 * they change none again. Every hook that had fired since the checkpoint then fires again.
 *
 * So save whatever must carry over in on_save_checkpoint, and keep that state the same on every worker.
 *
 * UNDER troupe.Loop the loop is the program's own, and docs/plugins.md says where each hook then falls. There
 * a collective outlasts a lost worker inside the call, so no hook fires twice on a survivor. */
#ifndef TROUPE_CALLBACK_H
#define TROUPE_CALLBACK_H

#include "trainer.h"

/* Defines the plugin: a name, then one or more TROUPE_HOOK()s. */
#define TROUPE_CALLBACK(name, ...) TROUPE_PLUGIN_("callback", troupe_outputs, name, __VA_ARGS__)

/* For a callback that runs its own collectives for each batch, like PyTorch's Joinable. List it with the
 * TROUPE_HOOK()s. A worker with no samples in a step has "joined", for the rest of the epoch.
 *
 *   step(self, trainer)   In each step, on the workers that have samples.
 *   main(self, trainer)   Instead of `step`, on those that have joined. It must run the same collectives.
 *   post(self, trainer, int is_last_joiner)
 *                         On all, after the epoch's steps. `is_last_joiner` is true on the workers that had
 *                         samples in its last step. */
#define TROUPE_JOINABLE(step, main, post) \
    TROUPE_HOOK(join_step, step), TROUPE_HOOK(join_main, main), TROUPE_HOOK(join_post, post)

/* What an epoch produced. The same on every worker. */
typedef struct troupe_outputs {
    const double *losses; /* of each of its steps */
    uint64_t count;
} troupe_outputs;

/* Most hooks take only (void *self, troupe_trainer *trainer). These take more, borrowed for the call:
 *
 *   on_train_epoch_end   optionally, const troupe_outputs *outputs
 *   on_exception         const char *message
 *   on_load_checkpoint   const void *state, size_t size: what rank 0 gave to troupe_save_state. It does not
 *                        fire for a callback that the checkpointed job lacked.
 *   on_log               const char *const *names, const double *values, size_t count: the metrics of
 *                        step troupe_step(), named as in troupe_metric. They are the same on every worker.
 *                        Those that every step has are given only every trainer.log_every steps. */
#define TROUPE_ARGS_TRAINER (void *, troupe_trainer *)
#define TROUPE_ARGS_OUTPUTS (void *, troupe_trainer *, const troupe_outputs *)
#define TROUPE_ARGS_MESSAGE (void *, troupe_trainer *, const char *)
#define TROUPE_ARGS_STATE (void *, troupe_trainer *, const void *, size_t)
#define TROUPE_ARGS_FIGURES (void *, troupe_trainer *, const char *const *, const double *, size_t)
#define TROUPE_ARGS_JOINER (void *, troupe_trainer *, int)

#define TROUPE_FORMS_setup(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_load_checkpoint(X, hook) X(hook, STATE)
#define TROUPE_FORMS_on_membership_change(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_fit_start(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_train_start(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_train_epoch_start(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_train_batch_start(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_join_step(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_join_main(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_after_backward(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_before_optimizer_step(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_after_optimizer_step(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_train_batch_end(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_join_post(X, hook) X(hook, JOINER)
#define TROUPE_FORMS_on_validation_start(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_validation_epoch_start(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_validation_batch_start(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_validation_batch_end(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_validation_epoch_end(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_validation_end(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_train_epoch_end(X, hook) X(hook, TRAINER) X(hook, OUTPUTS)
#define TROUPE_FORMS_on_save_checkpoint(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_log(X, hook) X(hook, FIGURES)
#define TROUPE_FORMS_on_train_end(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_fit_end(X, hook) X(hook, TRAINER)
#define TROUPE_FORMS_on_exception(X, hook) X(hook, MESSAGE)
#define TROUPE_FORMS_teardown(X, hook) X(hook, TRAINER)

/* clang-format off */
#define TROUPE_CALLBACK_HOOKS(X) \
    X(setup) X(on_load_checkpoint) X(on_membership_change) X(on_fit_start) X(on_train_start) \
    X(on_train_epoch_start) X(on_train_batch_start) X(join_step) X(join_main) X(on_after_backward) \
    X(on_before_optimizer_step) X(on_after_optimizer_step) X(on_train_batch_end) X(join_post) \
    X(on_validation_start) X(on_validation_epoch_start) X(on_validation_batch_start) \
    X(on_validation_batch_end) X(on_validation_epoch_end) X(on_validation_end) X(on_train_epoch_end) \
    X(on_save_checkpoint) X(on_log) X(on_train_end) X(on_fit_end) X(on_exception) X(teardown)
/* clang-format on */

TROUPE_DECLARE_HOOKS_(TROUPE_CALLBACK_HOOKS)

#endif
