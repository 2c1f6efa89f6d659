#include "cli/preflight.h"

#include "base/whereabouts.h"
#include "rpc/job/job.h"
#include "rpc/proto/message.h"
#include "worker/collective/collective.h"
#include "worker/device/cpu/cpu.h"
#include "worker/device/gpu.h"
#include "worker/train/course.h"
#include "worker/train/facts.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

size_t memory_total(struct memory_use use)
{
    return use.parameters + use.gradients + use.optimizer + use.activations;
}

/* Only a warning: one list of globs may serve several models. */
static void warn_of_idle_globs(const OptimizerSpec *optimizer, const struct model *model)
{
    for (size_t i = 0; i < optimizer->n_no_decay; i++) {
        size_t tensor = 0;
        while (tensor < model->tensor_count &&
               fnmatch(optimizer->no_decay[i], model->tensors[tensor].name, 0) != 0)
            tensor++;
        if (tensor == model->tensor_count)
            fprintf(
                stderr,
                "warning: optimizer.no_decay: %s matches no tensor; a glob matches a whole name, such as %s\n",
                phrase_quoted(optimizer->no_decay[i]).string, model->tensors[tensor - 1].name);
    }
}

/* With `device: auto`, each worker of a model gets a GPU if there are enough. */
static void deal_gpus(JobSpec *job, struct workload *workload, struct faults *faults)
{
    bool is_wanted = job->resources->gpus > 0;
    bool is_welcome = workload->job && !workload->model.is_cpu_only && strcmp(job->device, "auto") == 0 &&
                      !node_find(faults->document, "resources.gpus");
    if (faults->count > 0 || !(is_wanted || (is_welcome && gpus_might_exist())))
        return;

    struct error err;
    struct gpus gpus;
    int64_t each = is_wanted ? job->resources->gpus : 1;
    bool has_any = gpus_discover(&gpus, &err) == STATUS_OK;
    if (has_any && gpus.count >= (size_t)(job->workers->max * each)) {
        if (is_welcome && device_find("cuda", &workload->device, &err) == STATUS_OK)
            job_use_gpus(job);
        return;
    }

    if (has_any)
        error_format(&err,
                     "%" PRId64 " workers need %s each, and only %zu %s visible here (see `troupe doctor`)",
                     job->workers->max, each == 1 ? "a GPU" : "several GPUs", gpus.count,
                     gpus.count == 1 ? "is" : "are");
    if (is_wanted)
        faults_add(faults,
                   has_any                                         ? "workers"
                   : node_find(faults->document, "resources.gpus") ? "resources.gpus"
                                                                   : "device",
                   "%s", err.message);
    else
        fprintf(stderr, "warning: device: auto is the CPU: %s\n", err.message);
}

static void measure(const struct workload *workload, struct preflight *out)
{
    const JobSpec *job = workload->job;
    struct plan plan;
    plan_make(&plan, workload, (size_t)job->workers->max, NULL);

    out->parameters = workload->model.parameter_count;
    out->train_samples = workload->train.samples;
    out->val_samples = workload->val.samples;
    out->steps_per_epoch = plan.steps_per_epoch;
    out->total_steps = plan.total_steps;

    struct error unused; /* on one node, auto is shm */
    const struct backend *backend;
    out->shares_parameters = plan_may_share_parameters(&plan) && workload->device->is_host &&
                             backend_find(strcmp(job->backend, "auto") == 0 ? "shm" : job->backend, &backend,
                                          &unused) == STATUS_OK &&
                             backend_shares_common(backend);
    out->memory = plan_memory(&plan, 0, out->shares_parameters);
    plan_free(&plan);
}

struct excuses {
    const JobSpec *job;
    struct faults *faults;
    bool any;
};

static void excuse_if_absent(void *context, const char *key, char **path)
{
    struct excuses *excuses = context;
    if (job_uploads(excuses->job, *path) || path_exists(*path))
        return;
    faults_excuse(excuses->faults, key);
    excuses->any = true;
}

/* `workload` is NULL if it could not be opened whole. */
static enum status choose_checkpoint(JobSpec *job, const char *path, const struct workload *workload,
                                     int64_t total_steps, struct error *err)
{
    if (job->n_command > 0)
        return error_set(err, STATUS_INVALID, "--resume: a command has no checkpoints of troupe's");

    struct checkpoint checkpoint = {0};
    struct text passed_over = {0};
    enum status status = checkpoint_open_newest(path, &checkpoint, &passed_over, err);
    fputs(text_string(&passed_over), stderr);
    text_free(&passed_over);
    if (status == STATUS_OK && workload) {
        Course *ours = course_create(workload, NULL);
        facts_gather(workload, ours);
        status = facts_check_stored(ours, &checkpoint, err);
        message_free(ours);
    }
    if (status == STATUS_OK && total_steps > 0 && checkpoint.state->step >= total_steps)
        fprintf(stderr,
                "warning: the checkpoint is of step %" PRId64 ", and the job ends at step %" PRId64 "; "
                "to train on, raise trainer.max_epochs or trainer.max_steps\n",
                checkpoint.state->step, total_steps);
    if (status == STATUS_OK)
        job->resume = path_absolute(checkpoint.folder);
    checkpoint_close(&checkpoint);
    return status == STATUS_OK ? status : error_wrap(err, status, "--resume");
}

static enum status examine(JobSpec *job, const char *resume, bool runs_here, struct faults *faults,
                           struct preflight *out, struct error *err)
{
    struct workload workload = {0};
    struct excuses excuses = {job, faults, .any = faults_touch(faults, "command") || job->n_command > 0};
    bool has_model = !excuses.any;
    if (job_is_python(job)) { /* only its workers can open the bundle */
        excuses.any = true;
        out->total_steps = job->python->steps;
        out->parameters = (size_t)job->python->parameters;
    }
    if (!runs_here) {
        faults_excuse(faults, "device");
        faults_excuse(faults, "backend");
        job_visit_paths(job, excuse_if_absent, &excuses);
    }
    if (has_model && job_is_python(job))
        workload_open_python(&workload, job, (struct cargo){0}, faults);
    else if (has_model)
        workload_open(&workload, job, true, faults);
    if (runs_here)
        deal_gpus(job, &workload, faults);
    else
        workload.device = &cpu_device;

    if (has_model && faults->count == 0 && !excuses.any) {
        warn_of_idle_globs(job->optimizer, &workload.model);
        measure(&workload, out);
    }
    enum status status =
        faults->count == 0 && resume
            ? choose_checkpoint(job, resume, excuses.any ? NULL : &workload, out->total_steps, err)
            : STATUS_OK;
    workload_close(&workload);
    return status;
}

/* -n is one more setting, which comes first. */
JobSpec *preflight_read_job(const struct arguments *arguments, struct faults *faults)
{
    const char *copies = arguments->values[FLAG_COPIES], *colon = copies ? strchr(copies, ':') : NULL;
    struct strings settings = {0};
    if (copies)
        strings_add(&settings, colon ? string_format("workers={min: %.*s, max: %s}", (int)(colon - copies),
                                                     copies, colon + 1)
                                     : string_format("workers=%s", copies));
    for (size_t i = 0; i < arguments->lists[FLAG_SET].count; i++)
        strings_add(&settings, string_copy(arguments->lists[FLAG_SET].items[i]));
    if (arguments->values[FLAG_TRACE] && copies)
        faults_add(faults, "--trace", "is for training, and a command has no phases");
    else if (arguments->values[FLAG_TRACE])
        strings_add(&settings, string_copy("trainer.trace=true"));

    JobSpec *job = job_read((struct job_text){copies ? "-n" : arguments->operands[0],
                                              .settings = (const char *const *)settings.items,
                                              .setting_count = settings.count,
                                              .command = copies ? arguments->operands : NULL},
                            faults);
    strings_free(&settings);
    return job;
}

enum status preflight_report(struct faults *faults, struct error *err)
{
    bool has_faults = faults->count > 0;
    if (has_faults) {
        fprintf(stderr, "%s\n", text_string(&faults->lines));
        err->message[0] = '\0';
    }
    faults_free(faults);
    return has_faults ? STATUS_INVALID : STATUS_OK;
}

enum status preflight_check(const struct arguments *arguments, bool runs_here, struct preflight *out,
                            struct error *err)
{
    whereabouts_report_crashes();
    struct faults faults = {0};
    JobSpec *job = preflight_read_job(arguments, &faults);
    *out = (struct preflight){.job = job};

    enum status status =
        job ? examine(job, arguments->values[FLAG_RESUME], runs_here, &faults, out, err) : STATUS_INVALID;
    if (preflight_report(&faults, err) != STATUS_OK)
        status = STATUS_INVALID;
    if (status != STATUS_OK)
        message_free(job);
    return status;
}
