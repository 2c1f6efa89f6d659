#include "worker/train/workload.h"

#include "base/file.h"
#include "base/memory.h"
#include "rpc/job/job.h"
#include "rpc/job/outputs.h"
#include "worker/collective/collective.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct culprit {
    struct faults *faults;
    const char *key;
};

static void blame_part(void *context, const char *part, const char *why)
{
    const struct culprit *culprit = context;
    char *key = part ? string_format("%s.%s", culprit->key, part) : string_copy(culprit->key);
    faults_add(culprit->faults, key, "%s", why);
    free(key);
}

static bool open_plugin(const PluginSpec *spec, const struct plugin_kind *kind, struct culprit culprit,
                        struct plugin *out)
{
    if (faults_touch(culprit.faults, culprit.key))
        return false;

    struct error err;
    if (plugin_load(spec->plugin, kind, out, &err) != STATUS_OK) {
        blame_part(&culprit, "plugin", err.message);
        return false;
    }

    struct plugin_option *items = memory_new(spec->n_options, sizeof *items);
    for (size_t i = 0; i < spec->n_options; i++) {
        const OptionSpec *option = spec->options[i];
        items[i] = (struct plugin_option){option->name, option->values, option->n_values, option->is_list};
    }
    bool good = plugin_create(
        out, &(struct plugin_options){items, spec->n_options, blame_part, &culprit, output_check_name});
    free(items);
    return good;
}

static bool adopt_plugin(const troupe_plugin *entry, const struct plugin_kind *kind, struct faults *faults,
                         struct plugin *out)
{
    struct error err;
    if (plugin_adopt(entry, kind, out, &err) == STATUS_OK)
        return plugin_create(
            out, &(struct plugin_options){NULL, 0, blame_part, &(struct culprit){faults, "python"}, NULL});
    faults_add(faults, "python", "%s", err.message);
    return false;
}

static bool open_model(struct workload *workload, struct faults *faults)
{
    struct plugin *plugin = &workload->model.plugin;
    if (workload->cargo.model ? !adopt_plugin(workload->cargo.model, &plugin_kind_model, faults, plugin)
                              : !open_plugin(workload->job->model, &plugin_kind_model,
                                             (struct culprit){faults, "model"}, plugin))
        return false;

    struct error err;
    bool good = model_declare(&workload->model, &err) == STATUS_OK;
    if (!good)
        faults_add(faults, "model", "%s", err.message);
    return good;
}

static void check_machine(struct workload *workload, struct faults *faults)
{
    const JobSpec *job = workload->job;
    struct error err;
    if (!faults_touch(faults, "device") && device_find(job->device, &workload->device, &err) != STATUS_OK)
        faults_add(faults, "device", "%s", err.message);

    const struct backend *backend;
    if (!faults_touch(faults, "backend") && strcmp(job->backend, "auto") != 0 &&
        backend_find(job->backend, &backend, &err) != STATUS_OK)
        faults_add(faults, "backend", "%s", err.message);
}

static void close_callbacks(struct workload *workload)
{
    for (size_t i = 0; i < workload->callback_count; i++)
        plugin_destroy(&workload->callbacks[i]);
    free(workload->callbacks);
}

void workload_renew_callbacks(struct workload *workload, struct faults *faults)
{
    const JobSpec *job = workload->job;
    close_callbacks(workload);
    size_t brought = workload->cargo.callback_count;
    workload->callback_count = brought + job->n_callbacks;
    workload->callbacks = memory_new(workload->callback_count, sizeof *workload->callbacks);
    for (size_t i = 0; i < brought; i++)
        adopt_plugin(&workload->cargo.callbacks[i], &plugin_kind_callback, faults, &workload->callbacks[i]);
    for (size_t i = 0; i < job->n_callbacks; i++) {
        char *key = string_format("callbacks.%zu", i);
        open_plugin(job->callbacks[i], &plugin_kind_callback, (struct culprit){faults, key},
                    &workload->callbacks[brought + i]);
        free(key);
    }
}

uint32_t workload_precision(const struct workload *workload)
{
    const char *name = workload->cargo.model ? "fp32" : workload->job->trainer->precision;
    return strcmp(name, "bf16") == 0   ? TROUPE_BFLOAT16
           : strcmp(name, "fp16") == 0 ? TROUPE_FLOAT16
                                       : TROUPE_FLOAT32;
}

static void check_model(const struct workload *workload, struct faults *faults)
{
    const JobSpec *job = workload->job;
    const struct model *model = &workload->model;
    if (model->is_cpu_only && strcmp(job->device, "cuda") == 0)
        faults_add(faults, "model.plugin", "%s runs only on the CPU; set device: cpu",
                   model->plugin.title.string);
    if (model->is_cpu_only && workload_precision(workload) != TROUPE_FLOAT32)
        faults_add(faults, "trainer.precision", "%s reads its parameters itself, so they must be fp32",
                   model->plugin.title.string);

    bool normalizes = job->data->normalize->mean != 0 || job->data->normalize->std != 1;
    if (model->format.is_sequence && normalizes && !faults_touch(faults, "data.normalize"))
        faults_add(faults, "data.normalize", "is not for tokens");
}

/* Weights that were trained on tables suit only the same columns and classes, in the same order. */
static void recall_schema(struct workload *workload, bool warns, struct faults *faults)
{
    struct error err;
    char *path = pretrained_sibling(&workload->weights, OUTPUT_SCHEMA);
    if (path_exists(path) &&
        schema_read(&workload->schema, path, workload->model.format.outputs, &err) != STATUS_OK)
        faults_add(faults, "model.weights", "%s", err.message);
    if (warns && !path_exists(path))
        fprintf(stderr,
                "warning: there is no %s, so columns and classes are taken in the order of data.train\n",
                path);
    free(path);
}

void workload_open_model(struct workload *workload, const JobSpec *job, bool scan, struct faults *faults)
{
    *workload = (struct workload){.job = job};
    check_machine(workload, faults);
    if (!open_model(workload, faults)) {
        workload->model.format = (struct sample_format){0};
        return;
    }

    if (*job->model->weights)
        pretrained_open(&workload->weights, job->model->weights, &workload->model, scan, faults);
    if (workload->weights.stored && job->data->n_train > 0 && *job->data->train[0]->csv)
        recall_schema(workload, scan, faults);
    check_model(workload, faults);
}

static struct source_request request_of(struct workload *workload, bool scan, struct faults *faults)
{
    const struct sample_format *format = &workload->model.format;
    return (struct source_request){format->inputs ? format : NULL, scan, faults, &workload->schema,
                                   &workload->mapped_data};
}

void workload_open_train(struct workload *workload, bool scan, struct faults *faults)
{
    const DataSpec *data = workload->job->data;
    struct source_request request = request_of(workload, scan, faults);
    dataset_open(&workload->train, data->train, data->n_train, job_lanes(workload->job), "data.train",
                 data->normalize, &request);
}

void workload_open_val(struct workload *workload, bool scan, struct faults *faults)
{
    const DataSpec *data = workload->job->data;
    struct source_request request = request_of(workload, scan, faults);
    dataset_open(&workload->val, data->val, data->n_val, 1, "data.val", data->normalize, &request);
}

void workload_open_python(struct workload *workload, const JobSpec *job, struct cargo cargo,
                          struct faults *faults)
{
    *workload = (struct workload){.job = job, .cargo = cargo};
    check_machine(workload, faults);
    if (cargo.model && open_model(workload, faults)) {
        dataset_outline(&workload->train, cargo.lanes, cargo.lane_count);
        dataset_outline(&workload->val, &cargo.val_samples, 1);
    }
    workload_renew_callbacks(workload, faults);
}

void workload_open(struct workload *workload, const JobSpec *job, bool scan, struct faults *faults)
{
    workload_open_model(workload, job, scan, faults);
    workload_open_train(workload, scan, faults);
    workload_open_val(workload, scan, faults);
    workload_renew_callbacks(workload, faults);
}

void workload_close(struct workload *workload)
{
    close_callbacks(workload);
    dataset_close(&workload->val);
    dataset_close(&workload->train);
    schema_free(&workload->schema);
    stamps_free(&workload->mapped_data);
    pretrained_close(&workload->weights);
    model_free(&workload->model);
    *workload = (struct workload){0};
}
