#include "cli/preflight.h"

#include "rpc/job/document.h"
#include "rpc/job/job.h"
#include "rpc/proto/message.h"
#include "worker/collective/collective.h"
#include "worker/device/gpu.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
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

/* With `device: auto`, each worker gets a GPU if there are enough. */
static void deal_gpus(JobSpec *job, struct faults *faults)
{
    bool is_wanted = job->resources->gpus > 0;
    bool is_welcome = strcmp(job->device, "auto") == 0 && !node_find(faults->document, "resources.gpus");
    if (faults->count > 0 || !(is_wanted || (is_welcome && gpus_might_exist())))
        return;

    struct error err;
    struct gpus gpus;
    bool has_any = gpus_discover(&gpus, &err) == STATUS_OK;
    if (has_any && gpus.count >= (size_t)job->workers) {
        if (is_welcome)
            job_use_gpus(job);
        return;
    }

    if (has_any)
        error_format(
            &err, "%" PRId64 " workers need a GPU each, and only %zu %s visible here (see `troupe doctor`)",
            job->workers, gpus.count, gpus.count == 1 ? "is" : "are");
    if (!is_wanted)
        fprintf(stderr, "warning: device: auto is the CPU: %s\n", err.message);
    else if (has_any || strcmp(job->device, "cuda") != 0) /* otherwise the workload blames the device */
        faults_add(faults, has_any ? "workers" : "resources.gpus", "%s", err.message);
}

static void measure(const struct workload *workload, struct preflight *out)
{
    const JobSpec *job = out->job;
    struct plan plan;
    plan_make(&plan, workload, (size_t)job->workers);

    struct error unused; /* the workload has been checked; on one node, auto is shm */
    const struct backend *backend;
    backend_find(strcmp(job->backend, "auto") == 0 ? "shm" : job->backend, &backend, &unused);

    out->parameters = workload->model.parameter_count;
    out->train_samples = workload->train.samples;
    out->val_samples = workload->val.samples;
    out->steps_per_epoch = plan.steps_per_epoch;
    out->total_steps = plan.total_steps;
    out->shares_parameters =
        plan.zero_stage > 0 && workload->device->is_host && backend_shares_common(backend);
    out->memory = plan_memory(&plan, 0, out->shares_parameters);
    plan_free(&plan);
}

enum status preflight_check(const struct arguments *arguments, struct preflight *out, struct error *err)
{
    const char *path = arguments->operands[0];
    struct text bytes = {0};
    enum status status = file_read(path, DOCUMENT_MOST_BYTES, &bytes, err);
    if (status != STATUS_OK) {
        text_free(&bytes);
        return status;
    }

    struct faults faults = {0};
    struct workload workload = {0};
    struct job_text text = {path, text_string(&bytes), bytes.length, arguments->settings,
                            arguments->setting_count};
    *out = (struct preflight){.job = job_parse(&text, &faults)};
    if (out->job) {
        deal_gpus(out->job, &faults);
        workload_open(&workload, out->job, true, &faults);
    }

    if (out->job && faults.count == 0) {
        warn_of_idle_globs(out->job->optimizer, &workload.model);
        measure(&workload, out);
    } else {
        fprintf(stderr, "%s\n", text_string(&faults.lines));
        err->message[0] = '\0';
        status = STATUS_INVALID;
    }

    workload_close(&workload);
    if (status != STATUS_OK)
        message_free(out->job);
    faults_free(&faults);
    text_free(&bytes);
    return status;
}
