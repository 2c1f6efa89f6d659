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
 *             on_train_batch_end          the weights are updated
 *         join_post
 *         with validation data:
 *             on_validation_start, on_validation_epoch_start
 *             each batch: on_validation_batch_start, on_validation_batch_end
 *             on_validation_epoch_end     the results are known
 *             on_validation_end
 *         on_train_epoch_end              also when training stops inside the epoch
 *     on_train_end, on_fit_end            model.safetensors is written
 *     teardown
 *
 * Two more fire between those. on_save_checkpoint follows the step that is saved, or if that ends an epoch,
 * on_train_epoch_end. on_log follows whatever produced figures.
 *
 * When the job fails or is interrupted, on_exception and teardown fire in place of the rest, on the workers
 * that live. They have a second to finish.
 *
 * WHAT THEY MAY CALL. Every hook may call all of <troupe/trainer.h>, except:
 *
 *     on_log, on_save_checkpoint and
 *     on_load_checkpoint                  nothing under "Asking" or "Together"
 *     on_exception, and teardown then     the same: asking does nothing, and the rest fails
 *     teardown                            not troupe_request_checkpoint
 *     troupe_read_gradient                only in join_step, join_main and the two hooks after them
 *     troupe_save_state                   only in on_save_checkpoint
 *
 * WHETHER THEY FIRE AGAIN. When workers are lost or added, those that stay go on from where they were, under
 * new ranks. on_membership_change tells them. No other hook fires twice there, even if its step is computed
 * again, unless the loss made a "Together" call fail. That hook then fires again on all, and a worker that
 * had got past it is first set back, through on_load_checkpoint, to the state of one that had not.
 *
 * A newcomer catches up by itself: setup, on_fit_start, on_train_start, and the start hooks of the epoch and
 * the validation under way. In these, asking does nothing, and "Together" calls leave their values as they
 * are. It then gets on_load_checkpoint, with what on_save_checkpoint gave on one of the others.
 *
 * A job that rolls back has its callbacks torn down, destroyed and created again. As when it resumes, they go
 * through setup and the start hooks, then fire again all that had fired since the checkpoint.
 *
 * So keep in on_save_checkpoint's state whatever must carry over, and keep that the same on every worker. */
#ifndef TROUPE_CALLBACK_H
#define TROUPE_CALLBACK_H

#include "trainer.h"

/* Defines the plugin: a name, then one or more TROUPE_HOOK()s. */
#define TROUPE_CALLBACK(name, ...) TROUPE_PLUGIN_("callback", troupe_outputs, name, __VA_ARGS__)

/* Stands among the TROUPE_HOOK()s of a callback that runs collectives of its own for each input, as
 * PyTorch's Joinable does. A worker with no samples in a step has "joined", for the rest of the epoch.
 *
 *   step(self, trainer)   In each step, on the workers that have samples.
 *   main(self, trainer)   In its place on those that have joined. It shadows the collectives of `step`.
 *   post(self, trainer, int is_last_joiner)
 *                         On all, after the epoch's steps. A last joiner had samples in the last of them. */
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
 *   on_log               const char *const *names, const double *values, size_t count: figures of
 *                        troupe_step(), the same on every worker, as troupe_metric names them. Those that
 *                        come with every step are thinned by trainer.log_every. */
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
    X(on_before_optimizer_step) X(on_train_batch_end) X(join_post) \
    X(on_validation_start) X(on_validation_epoch_start) X(on_validation_batch_start) \
    X(on_validation_batch_end) X(on_validation_epoch_end) X(on_validation_end) X(on_train_epoch_end) \
    X(on_save_checkpoint) X(on_log) X(on_train_end) X(on_fit_end) X(on_exception) X(teardown)
/* clang-format on */

TROUPE_DECLARE_HOOKS_(TROUPE_CALLBACK_HOOKS)

#endif
