#include "scheduler/service/validation.h"

#include "base/file.h"
#include "base/string_map.h"
#include "rpc/client/client.h"
#include "rpc/files/blobs.h"
#include "rpc/job/job.h"
#include "rpc/proto/message.h"
#include "scheduler/dispatch/info.h"
#include "scheduler/service/owner_rules.h"
#include "scheduler/state/demand.h"
#include "scheduler/state/owner.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_LIVE_JOBS = 100000, MAX_CPUS = 1 << 20, MAX_SUBMITTER_BYTES = 128 };

static bool is_complete(const Submission *submission)
{
    const JobSpec *spec = submission->spec;
    if (!spec || !spec->workers || !spec->resources || !spec->recovery || spec->recovery->timeout <= 0 ||
        spec->recovery->stop_timeout <= 0 || spec->recovery->stall_timeout <= 0 ||
        submission->encrypted_env.len > 0 || strlen(submission->submitter) > MAX_SUBMITTER_BYTES)
        return false;
    if (submission_is_of_actor(submission) &&
        (submission->array || submission->n_after > 0 || spec->n_command > 0 || spec->resumed_job))
        return false;
    if (spec->python_actor && submission->kind != JOB_KIND__ACTOR)
        return false;
    if (submission->kind == JOB_KIND__TRAINING)
        return spec->model && spec->trainer && spec->checkpoint && !submission->group && spec->n_command == 0;
    if (submission->kind == JOB_KIND__ACTOR)
        return spec->workers->max == 1 &&
               (spec->python_actor ? spec->python_actor->n_command > 0 : spec->model != NULL);
    return !submission->group && ((submission->kind == JOB_KIND__GROUP && !job_shares_gpus(spec)) ||
                                  (submission->kind == JOB_KIND__COMMAND && spec->n_command > 0));
}

static bool are_resources_valid(const ResourcesSpec *spec)
{
    bool is_share = spec->gpus >= 1.0 / CORE_WHOLE_GPU && spec->gpus < 1;
    bool is_count = spec->gpus >= 0 && spec->gpus <= CORE_MAX_GPUS && spec->gpus == floor(spec->gpus);
    return spec->cpus >= 0 && spec->cpus <= MAX_CPUS && spec->cpu_share >= 0 && spec->cpu_share < 1 &&
           (is_share || is_count) && spec->whole_gpus == 0 && spec->memory >= 0 &&
           spec->memory <= INT64_C(1) << 53;
}

static enum status check_demand(const JobSpec *spec, struct error *err)
{
    if (spec->workers->min < 1 || spec->workers->min > spec->workers->max ||
        spec->workers->max > CORE_MAX_WORKERS)
        return error_set(err, STATUS_INVALID, "there must be from 1 to %d workers or seats",
                         CORE_MAX_WORKERS);
    if (!are_resources_valid(spec->resources) || spec->recovery->max_restarts < 0 || spec->time_limit < 0)
        return error_set(err, STATUS_INVALID,
                         "cpus and max_restarts must be at least 0, and gpus from 0 to 64");
    if (!strategy_is_known(spec->placement))
        return error_set(err, STATUS_INVALID,
                         "placement: expected pack, spread, strict_pack or strict_spread, found %s",
                         format_quoted(spec->placement).string);
    for (size_t i = 0; i < spec->n_labels; i++)
        if (!strchr(spec->labels[i], '=') || strchr(spec->labels[i], '\n'))
            return error_set(err, STATUS_INVALID, "labels: expected KEY=VALUE, found %s",
                             format_quoted(spec->labels[i]).string);
    return STATUS_OK;
}

static enum status check_actor(const struct scheduler *scheduler, const Submission *submission,
                               struct error *err)
{
    const JobSpec *spec = submission->spec;
    uint32_t owner = owner_number(scheduler, submission->owner);
    const struct job *namesake = *spec->name ? job_find_actor(scheduler, owner, spec->name) : NULL;
    if (namesake)
        return error_set(err, STATUS_INVALID, "actor %u already has the name %s", namesake->id,
                         format_quoted(spec->name).string);
    if (!submission->group)
        return STATUS_OK;

    const struct core_job *group = core_job(&scheduler->core, submission->group);
    if (!group || group->demand.kind != KIND_GROUP || group->demand.owner != owner || group->is_stopping ||
        job_has_ended(group))
        return error_set(err, STATUS_INVALID, "there is no placement group %u", submission->group);
    if (submission->seat > group->demand.max_workers)
        return error_set(err, STATUS_INVALID, "placement group %u has only %u seats", group->id,
                         group->demand.max_workers);
    if (resources_of(spec->resources).cpus > group->demand.cpus ||
        spec->resources->gpus > group->demand.gpus || spec->n_labels > 0 || job_shares_gpus(spec) ||
        spec->resources->memory > 0)
        return error_set(
            err, STATUS_INVALID,
            "an actor of placement group %u may ask for up to %g CPUs and %u GPUs, and for no labels",
            group->id, group->demand.cpus, group->demand.gpus);
    return STATUS_OK;
}

/* Each job of an array has its own copy of both lists. */
static enum status check_array(const Submission *submission, struct error *err)
{
    size_t count = submission_count_jobs(submission);
    if (count == 0 || count > JOB_MAX_ARRAY)
        return error_set(err, STATUS_INVALID, "--array: it must have from 1 to %d jobs", JOB_MAX_ARRAY);
    if (count * (submission->n_files + submission->n_after) > BLOBS_MAX_FILES)
        return error_set(err, STATUS_INVALID,
                         "--array: its jobs may have %d files in all, and %zu jobs have %zu each; "
                         "list what they need in `files`",
                         BLOBS_MAX_FILES, count, submission->n_files + submission->n_after);
    if (count > 1 && submission->spec->checkpoint && *submission->spec->checkpoint->dir)
        return error_set(err, STATUS_INVALID, "--array: its jobs cannot share a checkpoint.dir");
    return STATUS_OK;
}

/* A command may go on from training, since its program may attach. */
static enum status check_resumed_job(struct scheduler *scheduler, const Submission *submission,
                                     bool *has_trained, struct error *err)
{
    uint32_t id = submission->spec->resumed_job;
    const char *kind = submission->kind == JOB_KIND__COMMAND ? "command" : "training";
    char *folder = scheduler_job_folder(scheduler, id);
    JobUpdate *update;
    enum status status = job_look_up(scheduler, id, &update, err);
    *has_trained = status == STATUS_OK && strcmp(update->info->kind, "training") == 0;
    if (status == STATUS_OK && job_find(scheduler, id))
        status = error_set(err, STATUS_INVALID, "job %u has not ended; wait for it, or cancel it", id);
    else if (status == STATUS_OK && !*has_trained && strcmp(update->info->kind, kind) != 0)
        status = error_set(err, STATUS_INVALID, "the kind of job %u is %s, and of this one %s", id,
                           update->info->kind, kind);
    else if (status == STATUS_OK && !results_exist(folder)) /* they are removed before the job's row */
        status = error_set(err, STATUS_INVALID, "the results of job %u have been removed", id);
    free(folder);
    message_free(update);
    return status == STATUS_OK ? status : error_wrap(err, STATUS_INVALID, "--resume");
}

enum status submission_check_files(const struct scheduler *scheduler, const Submission *submission,
                                   Receipt *receipt, struct error *err)
{
    uint64_t bytes = 0, missing_bytes = 0;
    struct string_map missing = {0};
    char *uploads = scheduler->uploads ? scheduler_uploads_of(scheduler, submission->owner) : NULL;
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < submission->n_files; i++) {
        FileEntry *file = submission->files[i];
        bool is_regular = file->kind == FILE_KIND__REGULAR;
        if (!path_is_confined(file->name) || (is_regular && !blob_is_name(file->sha256)) || !uploads) {
            status = error_set(err, STATUS_INVALID,
                               "the upload %s is not a path inside the job's folder, with a SHA-256",
                               format_quoted(file->name).string);
        } else if (i == BLOBS_MAX_FILES || file->bytes > BLOBS_MAX_BYTES - bytes) {
            status = error_set(err, STATUS_INVALID, "a job may upload %d files and %s in all",
                               BLOBS_MAX_FILES, format_bytes(BLOBS_MAX_BYTES).string);
        } else if (is_regular && !string_map_get(&missing, file->sha256) &&
                   !blob_touch(uploads, file->sha256)) {
            string_map_put(&missing, file->sha256)->value = file;
            *APPEND(receipt->missing, receipt->n_missing) = (uint32_t)i;
            missing_bytes += file->bytes;
        }
        bytes += file->bytes;
    }
    string_map_free(&missing, NULL);
    free(uploads);

    if (status == STATUS_OK && missing_bytes > 0 && missing_bytes > disk_free_bytes(scheduler->uploads))
        return error_set(err, STATUS_FAILED,
                         "the job uploads %s, and the scheduler's disk has room for %s: "
                         "`troupe remove JOB` frees a job's results",
                         format_bytes(missing_bytes).string,
                         format_bytes(disk_free_bytes(scheduler->uploads)).string);
    return status;
}

enum status submission_check_actor(const struct scheduler *scheduler, const Submission *submission,
                                   struct error *err)
{
    if (!is_complete(submission) || submission->kind != JOB_KIND__ACTOR)
        return error_set(err, STATUS_INVALID, "the submission is incomplete");
    enum status status = check_demand(submission->spec, err);
    if (status == STATUS_OK)
        status =
            owner_admit(scheduler->owners[owner_number(scheduler, submission->owner)], submission->spec, err);
    return status == STATUS_OK ? check_actor(scheduler, submission, err) : status;
}

enum status submission_check(struct scheduler *scheduler, Submission *submission, struct error *err)
{
    if (!is_complete(submission))
        return error_set(err, STATUS_INVALID, "the submission is incomplete");
    if (scheduler->live_jobs + submission_count_jobs(submission) > MAX_LIVE_JOBS)
        return error_set(err, STATUS_FAILED,
                         "the cluster has its limit of %d jobs and actors that have not ended",
                         MAX_LIVE_JOBS);

    submission->may_be_requeued &= scheduler->private_results != NULL;
    submission->continues &= submission->may_be_requeued;
    if (!submission->may_be_requeued)
        submission->identity = random_identity();

    enum status status = check_demand(submission->spec, err);
    if (status == STATUS_OK && submission->array)
        status = check_array(submission, err);
    if (status == STATUS_OK)
        status =
            owner_admit(scheduler->owners[owner_number(scheduler, submission->owner)], submission->spec, err);
    if (status == STATUS_OK && submission->kind == JOB_KIND__ACTOR)
        status = check_actor(scheduler, submission, err);
    bool has_trained = false;
    if (status == STATUS_OK && submission->spec->resumed_job)
        status = check_resumed_job(scheduler, submission, &has_trained, err);

    if (status != STATUS_OK || checkpoints_are_own(submission))
        return status;

    char *resumed = scheduler_job_folder(scheduler, submission->spec->resumed_job);
    if (submission->kind == JOB_KIND__TRAINING)
        status = checkpoints_admit(submission->spec, resumed, err);
    else if (submission->kind == JOB_KIND__COMMAND && submission->spec->checkpoint)
        status = checkpoints_admit_command(submission->spec, resumed, has_trained, err);
    free(resumed);
    return status;
}
