#include "cli/resume.h"

#include "cli/command.h"
#include "rpc/proto/message.h"
#include "worker/loop/job_fingerprint.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static enum status check_checkpoint(const struct workload *workload, const struct checkpoint *checkpoint,
                                    struct error *err)
{
    Fingerprint *ours = job_fingerprint_make(workload);
    enum status status = job_fingerprint_check_checkpoint(workload, ours, checkpoint, err);
    message_free(ours);
    return status;
}

/* A job takes all that is in its checkpoint.dir for its own, so later ones there would be mixed with it. */
static enum status resume_in_place(JobSpec *job, const struct checkpoint *checkpoint, struct error *err)
{
    struct checkpoint newest = {0};
    struct text passed_over = {0};
    enum status status = checkpoint_open_newest(job->checkpoint->dir, &newest, &passed_over, err);
    if (status == STATUS_OK && newest.state->step > checkpoint->state->step)
        status = error_set(err, STATUS_INVALID,
                           "checkpoint.dir has a later one, %s; go on from that, or choose another folder",
                           newest.folder);
    job->resumed_case = JOB_SPEC__RESUMED_RESUMED_STEP;
    job->resumed_step = checkpoint->state->step;
    text_free(&passed_over);
    checkpoint_close(&newest);
    return status;
}

static enum status choose_checkpoint(JobSpec *job, const char *path, const struct workload *workload,
                                     int64_t total_steps, struct error *err)
{
    struct checkpoint checkpoint = {0};
    struct text passed_over = {0};
    enum status status = checkpoint_open_newest(path, &checkpoint, &passed_over, err);
    fputs(text_string(&passed_over), stderr);
    text_free(&passed_over);
    if (status != STATUS_OK)
        return status;

    if (workload)
        status = check_checkpoint(workload, &checkpoint, err);
    if (status == STATUS_OK && total_steps > 0 && checkpoint.state->step == total_steps)
        fprintf(stderr,
                "The job ends at step %" PRId64 ", which the checkpoint has reached; " ADVICE_TO_TRAIN_ON
                "\n",
                total_steps);

    char *parent = path_join(checkpoint.folder, "..");
    if (status == STATUS_OK && paths_are_same_file(parent, job->checkpoint->dir))
        status = resume_in_place(job, &checkpoint, err);
    else if (status == STATUS_OK)
        job->resume = path_absolute(checkpoint.folder);
    free(parent);
    checkpoint_close(&checkpoint);
    return status;
}

enum status resume_choose(JobSpec *job, const char *from, bool runs_here, const struct workload *workload,
                          int64_t total_steps, struct error *err)
{
    bool is_command = job->n_command > 0, is_number = *from && !from[strspn(from, "0123456789")];
    if (!runs_here && is_number && (is_command || !path_exists(from))) {
        int64_t id = 0;
        enum status status = argument_integer("--resume", from, 1, UINT32_MAX, &id, err);
        job->resumed_job = (uint32_t)id;
        return status;
    }

    enum status status = choose_checkpoint(job, from, workload, total_steps, err);
    if (status != STATUS_OK && is_command && is_number)
        error_advise(err, "only `submit` takes a job's id");
    return status == STATUS_OK ? status : error_wrap(err, status, "--resume");
}
