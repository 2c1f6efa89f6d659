#include "cli/trained.h"

#include "base/backtrace.h"
#include "base/memory.h"
#include "cli/preflight.h"
#include "rpc/job/job.h"
#include "rpc/proto/message.h"
#include "worker/device/gpu.h"

#include <stdlib.h>
#include <string.h>

/* What is no array is a table, whatever its name. One that cannot be read is blamed when it is opened. */
static bool holds_a_table(const char *path)
{
    struct mapping file = {0};
    bool is_table = file_map(path, &file, &(struct error){0}) == STATUS_OK && !array_detect(file);
    file_unmap(&file);
    return is_table;
}

static void use_input(JobSpec *job, const char *path, const struct strings *options,
                      struct diagnostics *diagnostics)
{
    MESSAGE_CLEAR(job->data, val);
    SourceSpec *source = *MESSAGE_APPEND(job->data, val) = message_create(&source_spec__descriptor);
    *(holds_a_table(path) ? &source->csv : &source->x) = path_absolute(path);
    job_read_input_options(source, options, diagnostics);
}

/* Weights that name no columns have been found to take those of data.train. */
static void open_data(struct trained *trained, const char *val_key, struct diagnostics *diagnostics)
{
    struct workload *workload = &trained->workload;
    const DataSpec *data = trained->job->data;
    workload_recall_schema(workload, false, diagnostics);
    if (diagnostics->count > 0)
        return;

    if (data->n_val == 0 ||
        (job_first_table(data->train, data->n_train) && workload->schema.column_count == 0))
        workload_open_train(workload, true, diagnostics);
    if (strcmp(val_key, JOB_INPUT_KEY) == 0)
        diagnostics->file = NULL; /* which has no line about it */
    workload_open_val(workload, val_key, true, diagnostics);
    trained->data = data->n_val > 0 ? &workload->val : &workload->train;
}

static void open_workload(const struct arguments *arguments, const struct strings *input_options,
                          struct trained *out, struct diagnostics *diagnostics)
{
    const char *input = arguments->values[FLAG_INPUT];
    JobSpec *job = out->job;
    struct workload *workload = &out->workload;
    if (arguments->values[FLAG_WEIGHTS]) {
        if (*job->model->weights)
            free(job->model->weights);
        job->model->weights = path_absolute(arguments->values[FLAG_WEIGHTS]);
    }
    if (input)
        use_input(job, input, input_options, diagnostics);
    if (!*job->model->weights)
        diagnostics_add(diagnostics, "model.weights", "is not set, so --weights is needed");
    if (diagnostics->count > 0)
        return;

    diagnostics_suppress(diagnostics, "backend");
    workload_open_model(workload, job, true, diagnostics);
    if (diagnostics->count == 0 && !arguments->values[FLAG_PROMPT] && !arguments->values[FLAG_TOKENS])
        open_data(out, input ? JOB_INPUT_KEY : "data.val", diagnostics);

    struct error unused; /* the device stays the CPU */
    if (strcmp(job->device, "auto") == 0 && !workload->model.is_cpu_only && gpus_might_exist())
        device_find("cuda", &workload->device, &unused);
}

/* The settings that are about --input go to `input_options`, and the others to the job. */
static JobSpec *read_job(const struct arguments *arguments, struct strings *input_options,
                         struct diagnostics *diagnostics)
{
    struct arguments rest = *arguments;
    rest.lists[FLAG_SET] = (struct strings){0};
    for (size_t i = 0; i < arguments->lists[FLAG_SET].count; i++) {
        const char *setting = arguments->lists[FLAG_SET].items[i];
        bool is_input = arguments->values[FLAG_INPUT] &&
                        strncmp(setting, JOB_INPUT_KEY ".", strlen(JOB_INPUT_KEY ".")) == 0;
        strings_add(is_input ? input_options : &rest.lists[FLAG_SET], string_copy(setting));
    }

    JobSpec *job = preflight_read_job(&rest, diagnostics);
    strings_free(&rest.lists[FLAG_SET]);
    return job;
}

enum status trained_open(const struct arguments *arguments, struct trained *out, struct error *err)
{
    exit_on_interrupt();
    backtrace_watch_alone();
    struct diagnostics diagnostics = {0};
    struct strings input_options = {0};
    *out = (struct trained){.job = read_job(arguments, &input_options, &diagnostics)};
    if (out->job && out->job->n_command > 0)
        diagnostics_add(
            &diagnostics, "command",
            "this job runs a command, and has no model plugin; load what its program saved in a program of your own");
    if (out->job && diagnostics.count == 0)
        open_workload(arguments, &input_options, out, &diagnostics);
    strings_free(&input_options);

    enum status status = preflight_report(&diagnostics, err);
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
