#include "cli/trained.h"

#include "base/whereabouts.h"
#include "cli/preflight.h"
#include "rpc/job/job.h"
#include "rpc/proto/message.h"
#include "worker/device/gpu.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

static bool names_a_table(const char *path)
{
    return fnmatch("*.@(csv|tsv|txt)?(.gz)", path, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}

static void use_input(JobSpec *job, const char *path)
{
    MESSAGE_CLEAR(job->data, val);
    SourceSpec *source = *MESSAGE_APPEND(job->data, val) = message_create(&source_spec__descriptor);
    *(names_a_table(path) ? &source->csv : &source->x) = path_absolute(path);
}

static void open_data(struct trained *trained, struct faults *faults)
{
    struct workload *workload = &trained->workload;
    const DataSpec *data = trained->job->data;
    bool lacks_schema = *data->train[0]->csv && workload->schema.columns.count == 0;
    if (data->n_val == 0 || lacks_schema)
        workload_open_train(workload, true, faults);
    workload_open_val(workload, true, faults);
    trained->data = data->n_val > 0 ? &workload->val : &workload->train;
}

static void open_workload(const struct arguments *arguments, struct trained *out, struct faults *faults)
{
    JobSpec *job = out->job;
    struct workload *workload = &out->workload;
    if (arguments->values[FLAG_WEIGHTS]) {
        if (*job->model->weights)
            free(job->model->weights);
        job->model->weights = path_absolute(arguments->values[FLAG_WEIGHTS]);
    }
    if (arguments->values[FLAG_INPUT])
        use_input(job, arguments->values[FLAG_INPUT]);
    if (!*job->model->weights)
        faults_add(faults, "model.weights", "is not set, so --weights is needed");
    if (faults->count > 0)
        return;

    faults_excuse(faults, "backend");
    workload_open_model(workload, job, true, faults);
    if (faults->count == 0 && !arguments->values[FLAG_PROMPT] && !arguments->values[FLAG_TOKENS])
        open_data(out, faults);

    struct error unused; /* the device stays the CPU */
    if (strcmp(job->device, "auto") == 0 && !workload->model.is_cpu_only && gpus_might_exist())
        device_find("cuda", &workload->device, &unused);
}

enum status trained_open(const struct arguments *arguments, struct trained *out, struct error *err)
{
    exit_on_interrupt();
    whereabouts_report_crashes();
    struct faults faults = {0};
    *out = (struct trained){.job = preflight_read_job(arguments, &faults)};
    if (out->job && out->job->n_command > 0)
        faults_add(&faults, "command", "this job has no model");
    if (out->job && job_is_python(out->job))
        faults_add(&faults, "python",
                   "this job's model is a PyTorch module; use Trainer.validate, or call the module");
    if (out->job && faults.count == 0)
        open_workload(arguments, out, &faults);

    enum status status = preflight_report(&faults, err);
    return status == STATUS_OK
               ? inference_open(&out->inference, &out->workload, out->data ? out->data->samples : 1, err)
               : status;
}

void trained_close(struct trained *trained)
{
    inference_close(&trained->inference);
    workload_close(&trained->workload);
    message_free(trained->job);
}
