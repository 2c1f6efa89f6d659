#include "cli/preflight.h"

#include "rpc/job/document.h"
#include "rpc/job/job.h"
#include "rpc/proto/message.h"
#include "worker/collective/collective.h"

#include <fnmatch.h>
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
    out->shares_parameters = plan.zero_stage > 0 && backend_shares_common(backend);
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
    if (out->job)
        workload_open(&workload, out->job, true, &faults);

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
