/* Starts a generation that has no state to carry over. */
#include "base/file.h"
#include "base/tree.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"
#include "worker/train/facts.h"
#include "worker/train/regroup.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The caller frees it. */
static char *download_folder(void)
{
    const char *scratch = getenv(OUTPUT_SCRATCH_VARIABLE);
    return string_format("%s/.restore-%d", scratch ? scratch : ".", getpid());
}

static enum status open_own(const struct muster *muster, int64_t step, struct checkpoint *out,
                            struct error *err)
{
    bool is_shared = roster_shares_folder(muster->roster);
    char *downloads = download_folder();
    char *path = output_checkpoint(is_shared ? muster->roster->folder : downloads, step);
    path_remove(downloads);
    enum status status =
        is_shared ? STATUS_OK : actor_download_checkpoint(muster->trainer->actor, basename(path), path, err);
    if (status == STATUS_OK)
        status = checkpoint_open(path, true, out, err);
    free(path);
    free(downloads);
    return status;
}

/* The newest that every worker can read. Leaves `out` closed if there is none. */
static enum status open_newest(const struct muster *muster, struct checkpoint *out, struct error *err)
{
    const Members *roster = muster->roster;
    for (size_t i = 0; i < roster->n_checkpoints; i++) {
        enum status status = open_own(muster, roster->checkpoints[i], out, err);
        if (status != STATUS_OK && status != STATUS_INVALID)
            return status;
        if (status == STATUS_INVALID)
            fprintf(stderr, "troupe: the checkpoint step-%" PRId64 " is damaged: %s\n",
                    roster->checkpoints[i], err->message);

        double failures = status != STATUS_OK;
        status = collective_run(
            muster->station->group,
            &(struct operation){OPERATION_ALL_REDUCE, ITEM_DOUBLE, &failures, .count = 1, .is_on_host = true},
            err);
        if (status != STATUS_OK || failures == 0)
            return status;
        checkpoint_close(out);
    }
    return STATUS_OK;
}

static enum status open_checkpoint(const struct muster *muster, struct checkpoint *out, struct error *err)
{
    const struct trainer *trainer = muster->trainer;
    const JobSpec *job = trainer->workload.job;
    enum status status = open_newest(muster, out, err);
    bool is_inherited = !out->state || (job->resumed_case && out->state->step <= job->resumed_step);
    if (status == STATUS_OK && !out->state && *job->resume)
        status = checkpoint_open(job->resume, true, out, err);
    if (status == STATUS_OK && !out->state && job->resumed_case)
        status = error_set(err, STATUS_FAILED, "--resume: no checkpoint is left that can be read");
    if (status != STATUS_OK || !out->state)
        return status;

    TrainerState *state = out->state;
    state->is_stopping &= !is_inherited;
    if (!facts_have_same_data(trainer->own,
                              state)) { /* the epoch's remaining batches mean nothing in these */
        state->is_epoch_open = false;
        state->n_epoch_losses = 0;
    }
    status = facts_check_stored(job, trainer->own, out, err);
    return status == STATUS_OK ? course_check_end(state, muster->station->plan.total_steps, err) : status;
}

struct resending {
    struct trainer *trainer;
    char *folder;
    enum status status;
    struct error *err;
};

static bool resend(void *context, const char *name, const struct stat *info)
{
    struct resending *resending = context;
    if (resending->status != STATUS_OK || !S_ISREG(info->st_mode))
        return true;

    struct mapping file = {0};
    char *path = path_join(resending->folder, name);
    resending->status = file_map(path, &file, resending->err);
    FileChunk chunk = FILE_CHUNK__INIT;
    chunk.name = (char *)name;
    chunk.data = (ProtobufCBinaryData){file.size, (uint8_t *)file.bytes};
    chunk.last = chunk.is_kept_in_checkpoints = true;
    if (resending->status == STATUS_OK)
        actor_send_file(resending->trainer->actor, &chunk);
    file_unmap(&file);
    free(path);
    return true;
}

/* The callbacks will take it for granted that what they had saved by then, such as the best model, is in the
 * results. */
static enum status restore_saved_weights(struct trainer *trainer, const struct checkpoint *checkpoint,
                                         struct error *err)
{
    struct resending resending = {trainer, path_join(checkpoint->folder, OUTPUT_SAVED_WEIGHTS), .err = err};
    enum status status = tree_walk(resending.folder, "", resend, &resending, err);
    if (path_exists(resending.folder))
        weights_send_companions(trainer);
    free(resending.folder);
    return status == STATUS_OK ? resending.status : status;
}

static enum status forget_everything(struct trainer *trainer, struct error *err)
{
    struct diagnostics diagnostics = {0};
    if (trainer->course) {
        callbacks_abandon(trainer, NULL);
        workload_renew_callbacks(&trainer->workload, &diagnostics);
    }
    hooks_open(&trainer->hooks);
    trainer_drop_formers(trainer);
    station_destroy(trainer->station);
    trainer->station = NULL;
    message_free(trainer->course);
    trainer->course = NULL;

    enum status status = diagnostics_status(&diagnostics, err);
    diagnostics_free(&diagnostics);
    return status;
}

static void start_course(struct trainer *trainer, const TrainerState *stored)
{
    Course *course = trainer->course = course_create(&trainer->workload, stored);
    course->checkpointed = stored ? stored->step : -1;
    MESSAGE_CLEAR(course->state, facts);
    for (size_t i = 0; i < trainer->own->state->n_facts; i++)
        *MESSAGE_APPEND(course->state, facts) = message_copy(trainer->own->state->facts[i]);
    for (size_t i = 0; i < trainer->own->n_facts; i++)
        *MESSAGE_APPEND(course, facts) = message_copy(trainer->own->facts[i]);
}

enum status restore(const struct muster *muster, struct error *err)
{
    struct trainer *trainer = muster->trainer;
    struct checkpoint checkpoint = {0};
    Course *first = NULL;
    enum status status = forget_everything(trainer, err);
    muster_move_in(muster);
    if (status == STATUS_OK)
        status = muster_share(muster, 0, trainer->own, &course__descriptor, &first, err);
    if (status == STATUS_OK)
        status = muster_compare(muster, first, 0, err);
    message_free(first);
    if (status != STATUS_OK || muster->is_leaver)
        return status;

    status = facts_check_data(&trainer->workload, trainer->own, muster->roster->data, err);
    if (status == STATUS_OK)
        status = open_checkpoint(muster, &checkpoint, err);
    if (status == STATUS_OK && checkpoint.state && muster->station->rank == 0)
        status = restore_saved_weights(trainer, &checkpoint, err);
    if (status == STATUS_OK)
        status = station_open(muster->station, err);
    if (status == STATUS_OK)
        status = weights_load(muster->station, checkpoint.state ? &checkpoint : NULL, err);
    if (status == STATUS_OK)
        status = station_gather(muster->station, err);
    if (status == STATUS_OK)
        start_course(trainer, checkpoint.state);
    checkpoint_close(&checkpoint);

    char *downloads = download_folder();
    path_remove(downloads);
    free(downloads);
    return status;
}
