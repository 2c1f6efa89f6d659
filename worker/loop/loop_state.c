#include "worker/loop/loop_state.h"

#include "rpc/proto/message.h"
#include "worker/callbacks/catch_up.h"
#include "worker/checkpoint/saved_weights.h"
#include "worker/loop/job_fingerprint.h"
#include "worker/model/weights_upload.h"

#include <stdlib.h>

/* From a survivor */

static enum status save(void *context, struct text *out, struct state_files *files, struct error *err)
{
    struct fit_loop *loop = context;
    return catch_up_save(&loop->callbacks, out, files, err);
}

/* A survivor whose callbacks are set back is at the same position as the source. The loop on its stack holds
 * its run state, so that stays, and only gains the callbacks' states. */
static enum status load(void *context, const struct text *saved, struct state_files *files, struct error *err)
{
    struct fit_loop *loop = context;
    LoopState *source = message_unpack(&loop_state__descriptor, message_bytes(saved));
    if (!source || !source->run || !source->run->state) {
        message_free(source);
        return error_set(err, STATUS_FAILED, "another worker runs another release of troupe");
    }

    const TrainerState *theirs = source->run->state;
    if (loop->is_joining) {
        message_free(loop->view.run);
        loop->view.run = source->run;
        source->run = NULL;
    } else {
        MESSAGE_CLEAR(loop->view.run->state, callbacks); /* a checkpoint's, if the job has resumed */
        for (size_t i = 0; i < theirs->n_callbacks; i++)
            *MESSAGE_APPEND(loop->view.run->state, callbacks) = message_copy(theirs->callbacks[i]);
    }

    state_files_move(&loop->callbacks.call.files, files);
    enum status status = catch_up_load(&loop->callbacks, source, err);
    message_free(source);
    return status;
}

/* From a checkpoint, or the start */

static enum status reset(void *context, struct error *err)
{
    struct fit_loop *loop = context;
    if (!loop->view.run)
        return STATUS_OK;

    struct diagnostics diagnostics = {0};
    callbacks_abandon(&loop->callbacks, NULL);
    callbacks_close(&loop->callbacks);
    workload_renew_callbacks(&loop->workload, &diagnostics);
    callbacks_open(&loop->callbacks, &loop->view);
    compute_close(&loop->compute);
    message_free(loop->view.run);
    loop->view.run = NULL;

    enum status status = diagnostics_status(&diagnostics, err);
    diagnostics_free(&diagnostics);
    return status;
}

static enum status choose_checkpoint(const struct fit_loop *loop, struct checkpoint *checkpoint,
                                     struct error *err)
{
    bool is_inherited;
    enum status status = checkpoint_choose(loop->workload.job, checkpoint, &is_inherited, err);
    if (status != STATUS_OK || !checkpoint->state)
        return status;

    TrainerState *state = checkpoint->state;
    state->is_stopping &= !is_inherited;
    if (!job_fingerprint_has_same_data(loop->fingerprint,
                                       state)) { /* the rest of the epoch means nothing in these */
        state->is_epoch_open = false;
        state->n_epoch_losses = 0;
    }
    return job_fingerprint_check_checkpoint(&loop->workload, loop->fingerprint, checkpoint, err);
}

static enum status restore(void *context, const struct process_group *group, const Members *members,
                           struct checkpoint *checkpoint, struct error *err)
{
    struct fit_loop *loop = context;
    enum status status =
        job_fingerprint_check_data(loop->workload.job, loop->fingerprint, members->data, err);
    if (status == STATUS_OK)
        status = choose_checkpoint(loop, checkpoint, err);

    bool has_saved_weights = false;
    if (status == STATUS_OK && checkpoint->state && group->rank == 0)
        status = saved_weights_resend(checkpoint, loop->view.actor, &has_saved_weights, err);
    if (has_saved_weights)
        weights_send_companions(&loop->workload, loop->view.actor);
    state_files_move(&loop->callbacks.call.files, &checkpoint->files);
    if (status == STATUS_OK)
        loop->view.run =
            run_state_create(loop->workload.model.tensor_count, loop->fingerprint, checkpoint->state);
    return status;
}

static void first_weights(void *context, size_t tensor, struct range elements, float *out)
{
    const struct fit_loop *loop = context;
    weights_fill_first(&loop->workload, tensor, elements, out);
}

/* The events that an earlier rank 0 may have taken with it go first. */
static void describe(void *context, GroupReady *ready)
{
    const struct fit_loop *loop = context;
    run_state_replay(loop->view.run, loop->view.actor);
    ready->step = loop->view.run->state->step;
    ready->next_record = loop->view.run->state->next_record;
    ready->data = job_fingerprint_describe_data(loop->fingerprint);
}

static void free_activations(void *context)
{
    struct fit_loop *loop = context;
    pass_close(&loop->compute.pass);
}

struct elastic_client loop_state_client(struct fit_loop *loop)
{
    return (struct elastic_client){
        .sharding = &loop->sharding,
        .fingerprint = loop->fingerprint,
        .calls = &loop->callbacks.count,
        .context = loop,
        .save = save,
        .load = load,
        .reset = reset,
        .restore = restore,
        .first_weights = first_weights,
        .describe = describe,
        .free_activations = free_activations,
    };
}
