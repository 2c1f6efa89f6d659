#include "scheduler/service/admission.h"

#include "base/file.h"
#include "base/string_map.h"
#include "rpc/files/blobs.h"
#include "rpc/job/job.h"
#include "rpc/proto/message.h"
#include "scheduler/dispatch/info.h"
#include "scheduler/driver/decide.h"
#include "scheduler/state/demand.h"
#include "scheduler/state/node.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_LIVE_JOBS = 100000 };

static bool is_complete(const Submission *submission)
{
    const JobSpec *spec = submission->spec;
    if (!spec || !spec->workers || !spec->resources || !spec->recovery || spec->recovery->timeout <= 0 ||
        spec->recovery->stop_timeout <= 0)
        return false;
    if (submission->kind == JOB_KIND__TRAINING)
        return (spec->model || job_is_python(spec)) && spec->trainer && spec->checkpoint &&
               !submission->group;
    if (submission->kind == JOB_KIND__ACTOR)
        return spec->model && spec->workers->max == 1;
    return !submission->group && (submission->kind == JOB_KIND__GROUP ||
                                  (submission->kind == JOB_KIND__COMMAND && spec->n_command > 0));
}

static enum status check_demand(const JobSpec *spec, struct error *err)
{
    if (spec->workers->min < 1 || spec->workers->min > spec->workers->max ||
        spec->workers->max > CORE_MOST_WORKERS)
        return error_set(err, STATUS_INVALID, "there must be from 1 to %d workers or seats",
                         CORE_MOST_WORKERS);
    if (spec->resources->cpus < 0 || spec->resources->gpus < 0 || spec->resources->gpus > 64 ||
        spec->recovery->max_restarts < 0)
        return error_set(err, STATUS_INVALID,
                         "cpus and max_restarts must be at least 0, and gpus from 0 to 64");
    if (!strategy_is_known(spec->placement))
        return error_set(err, STATUS_INVALID,
                         "placement: expected pack, spread, strict_pack or strict_spread, found %s",
                         phrase_quoted(spec->placement).string);
    for (size_t i = 0; i < spec->n_labels; i++)
        if (!strchr(spec->labels[i], '=') || strchr(spec->labels[i], '\n'))
            return error_set(err, STATUS_INVALID, "labels: expected KEY=VALUE, found %s",
                             phrase_quoted(spec->labels[i]).string);
    return STATUS_OK;
}

static enum status check_actor(const struct scheduler *scheduler, const Submission *submission,
                               struct error *err)
{
    const JobSpec *spec = submission->spec;
    const struct job *namesake = *spec->name ? job_find_actor(scheduler, spec->name) : NULL;
    if (namesake)
        return error_set(err, STATUS_INVALID, "actor %u already has the name %s", namesake->id,
                         phrase_quoted(spec->name).string);
    if (!submission->group)
        return STATUS_OK;

    const struct core_job *group = core_job(&scheduler->core, submission->group);
    if (!group || group->demand.kind != KIND_GROUP || group->is_stopping || job_has_ended(group))
        return error_set(err, STATUS_INVALID, "there is no placement group %u", submission->group);
    if (spec->resources->cpus > group->demand.cpus || spec->resources->gpus > group->demand.gpus ||
        spec->n_labels > 0)
        return error_set(
            err, STATUS_INVALID,
            "an actor of placement group %u may ask for up to %lld CPUs and %u GPUs, and for no labels",
            group->id, (long long)group->demand.cpus, group->demand.gpus);
    return STATUS_OK;
}

static enum status check_resumed_job(struct scheduler *scheduler, const Submission *submission,
                                     struct error *err)
{
    uint32_t id = submission->spec->resumed_job;
    const char *kind = submission->kind == JOB_KIND__COMMAND ? "command" : "training";
    JobNews *news;
    enum status status = job_look_up(scheduler, id, &news, err);
    if (status == STATUS_OK && job_find(scheduler, id))
        status = error_set(err, STATUS_INVALID, "job %u has not ended; wait for it, or cancel it", id);
    else if (status == STATUS_OK && strcmp(news->info->kind, kind) != 0)
        status = error_set(err, STATUS_INVALID, "the kind of job %u is %s, and of this one %s", id,
                           news->info->kind, kind);
    message_free(news);
    return status == STATUS_OK ? status : error_wrap(err, STATUS_INVALID, "--resume");
}

static enum status check_files(const struct scheduler *scheduler, const Submission *submission,
                               Receipt *receipt, struct error *err)
{
    uint64_t bytes = 0, missing_bytes = 0;
    struct string_map missing = {0};
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < submission->n_files; i++) {
        FileEntry *file = submission->files[i];
        bool is_regular = file->kind == FILE_KIND__REGULAR;
        if (!path_is_confined(file->name) || (is_regular && !blob_is_name(file->sha256)) ||
            !scheduler->uploads) {
            status = error_set(err, STATUS_INVALID,
                               "the upload %s is not a path inside the job's folder, with a SHA-256",
                               phrase_quoted(file->name).string);
        } else if (i == BLOBS_MOST_FILES || file->bytes > BLOBS_MOST_BYTES - bytes) {
            status = error_set(err, STATUS_INVALID, "a job may upload %d files and %s in all",
                               BLOBS_MOST_FILES, phrase_bytes(BLOBS_MOST_BYTES).string);
        } else if (is_regular && !string_map_get(&missing, file->sha256) &&
                   !blob_touch(scheduler->uploads, file->sha256)) {
            string_map_put(&missing, file->sha256)->value = file;
            *APPEND(receipt->missing, receipt->n_missing) = (uint32_t)i;
            missing_bytes += file->bytes;
        }
        bytes += file->bytes;
    }
    string_map_free(&missing, NULL);

    if (status == STATUS_OK && missing_bytes > 0 && missing_bytes > disk_spare_bytes(scheduler->uploads))
        return error_set(err, STATUS_FAILED,
                         "the job uploads %s, and the scheduler's disk has room for %s: "
                         "`troupe remove JOB` frees a job's results",
                         phrase_bytes(missing_bytes).string,
                         phrase_bytes(disk_spare_bytes(scheduler->uploads)).string);
    return status;
}

static enum status check(struct scheduler *scheduler, const Submission *submission, Receipt *receipt,
                         struct error *err)
{
    if (!is_complete(submission))
        return error_set(err, STATUS_INVALID, "the submission is incomplete");
    if (scheduler->live_jobs >= MOST_LIVE_JOBS)
        return error_set(err, STATUS_FAILED,
                         "the cluster has its limit of %d jobs and actors that have not ended",
                         MOST_LIVE_JOBS);

    enum status status = check_demand(submission->spec, err);
    if (status == STATUS_OK && submission->kind == JOB_KIND__ACTOR)
        status = check_actor(scheduler, submission, err);
    if (status == STATUS_OK && submission->spec->resumed_job)
        status = check_resumed_job(scheduler, submission, err);
    if (status == STATUS_OK && submission->kind == JOB_KIND__TRAINING) {
        char *resumed = scheduler_job_folder(scheduler, submission->spec->resumed_job);
        status = checkpoints_admit(submission->spec, resumed, err);
        free(resumed);
    }
    return status == STATUS_OK ? check_files(scheduler, submission, receipt, err) : status;
}

/* NULL if the job cannot run on that node. */
static const char *kernels_of(const struct scheduler *scheduler, uint32_t node, const JobSpec *spec)
{
    const NodeHello *hello = scheduler->nodes[node].hello;
    const struct strings labels = {hello->labels, hello->n_labels};
    for (size_t i = 0; i < spec->n_labels; i++)
        if (!strings_have(&labels, spec->labels[i]))
            return NULL;
    for (size_t i = 0; scheduler->core.nodes[node].state != NODE_LOST && i < labels.count; i++)
        if (strncmp(labels.items[i], JOB_KERNELS_LABEL "=", strlen(JOB_KERNELS_LABEL) + 1) == 0)
            return labels.items[i];
    return NULL;
}

/* CPU kernels differ in their bits, so an exact job keeps to one set: that of most nodes, if any has a
 * majority. */
static void pin_kernels(const struct scheduler *scheduler, JobSpec *spec)
{
    const char *leader = NULL;
    size_t lead = 0;
    for (uint32_t node = 0; node < scheduler->core.node_count; node++) {
        const char *kernels = kernels_of(scheduler, node, spec);
        if (kernels && lead == 0)
            leader = kernels;
        if (kernels)
            lead = strcmp(kernels, leader) == 0 ? lead + 1 : lead - 1;
    }
    if (leader && !strings_have(&(struct strings){spec->labels, spec->n_labels}, leader))
        *MESSAGE_APPEND(spec, labels) = string_copy(leader);
}

/* Takes the submission. */
static enum status store(struct scheduler *scheduler, Submission *submission, struct job **out,
                         struct error *err)
{
    int lock;
    uint32_t id = 0;
    submission->identity = random_identity();
    enum status status = checkpoints_claim(submission, true, &lock, err);
    if (status == STATUS_OK)
        status = store_add_job(scheduler->store, submission, &id, err);
    if (status != STATUS_OK) {
        if (lock >= 0)
            close(lock);
        message_free(submission);
        return status;
    }

    struct job *job = *out = job_create(scheduler, id, submission);
    job->checkpoint_lock = lock;
    status = output_check_unused(job->results.folder, err);
    if (status == STATUS_OK && (status = job_create_results(scheduler, job, err)) != STATUS_OK &&
        !scheduler->private_results)
        path_remove(job->results.folder);
    if (status == STATUS_OK)
        return status;

    store_remove_job(scheduler->store, id, &(struct error){0});
    job_destroy(scheduler, job);
    return scheduler->private_results ? status : STATUS_FAILED;
}

enum status admit(struct scheduler *scheduler, Submission *submission, Receipt *receipt, struct error *err)
{
    enum status status = check(scheduler, submission, receipt, err);
    if (status != STATUS_OK || receipt->n_missing > 0) {
        message_free(submission);
        return status;
    }
    if (submission->kind == JOB_KIND__TRAINING && submission->spec->trainer->exact &&
        submission->spec->resources->gpus == 0)
        pin_kernels(scheduler, submission->spec);

    struct job *job;
    status = store(scheduler, submission, &job, err);
    if (status != STATUS_OK) {
        scheduler_add_disk_warning(scheduler, err);
        return status;
    }

    struct text labels = {0};
    receipt->job = job->id;
    scheduler_decide(scheduler, (struct event){EVENT_JOB_SUBMITTED, .job = job->id,
                                               .demand = demand_of(submission, &labels)});
    text_free(&labels);
    return STATUS_OK;
}
