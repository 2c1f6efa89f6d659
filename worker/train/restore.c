/* Starts a generation that has no state to carry over. */
#include "base/file.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"
#include "worker/train/facts.h"
#include "worker/train/regroup.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* What was downloaded stays mapped. */
static enum status open_own(const struct muster *muster, int64_t step, struct checkpoint *out,
                            struct error *err)
{
    bool is_shared = *muster->roster->folder;
    char *name = output_checkpoint(is_shared ? muster->roster->folder : OUTPUT_CHECKPOINTS, step);
    char *copy = string_format(".restore-%d/step-%" PRId64, getpid(), step);
    enum status status = is_shared ? STATUS_OK : actor_download(muster->trainer->actor, name, copy, err);
    if (status == STATUS_OK)
        status = checkpoint_open(is_shared ? name : copy, true, out, err);
    if (!is_shared)
        path_remove(copy);
    free(copy);
    free(name);
    return status;
}

/* The newest that every worker can read. Leaves `out` closed if there is none. */
static enum status open_newest(const struct muster *muster, struct checkpoint *out, struct error *err)
{
    const Roster *roster = muster->roster;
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
    const char *resume = trainer->workload.job->resume;
    enum status status = open_newest(muster, out, err);
    if (status == STATUS_OK && !out->state && *resume) {
        status = checkpoint_open(resume, true, out, err);
        if (status == STATUS_OK)
            out->state->is_stopping = false;
    }
    return status == STATUS_OK && out->state ? facts_check_stored(trainer->own, out, err) : status;
}

static enum status forget_everything(struct trainer *trainer, struct error *err)
{
    struct faults faults = {0};
    if (trainer->course) {
        callbacks_abandon(trainer, NULL);
        workload_renew_callbacks(&trainer->workload, &faults);
    }
    hooks_open(&trainer->hooks);
    trainer_drop_formers(trainer);
    station_destroy(trainer->station);
    trainer->station = NULL;
    message_free(trainer->course);
    trainer->course = NULL;

    enum status status = faults_status(&faults, err);
    faults_free(&faults);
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

    status = open_checkpoint(muster, &checkpoint, err);
    if (status == STATUS_OK)
        status = station_open(muster->station, err);
    if (status == STATUS_OK)
        status = weights_load(muster->station, checkpoint.state ? &checkpoint : NULL, err);
    if (status == STATUS_OK)
        status = station_gather(muster->station, err);
    if (status == STATUS_OK)
        start_course(trainer, checkpoint.state);
    checkpoint_close(&checkpoint);
    return status;
}
