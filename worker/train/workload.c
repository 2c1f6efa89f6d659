#include "worker/train/workload.h"

#include "base/memory.h"
#include "rpc/job/job.h"
#include "rpc/job/outputs.h"
#include "worker/collective/collective.h"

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

static bool open_model(struct workload *workload, struct faults *faults)
{
    const PluginSpec *spec = workload->job->model;
    if (!open_plugin(spec, &plugin_kind_model, (struct culprit){faults, "model"}, &workload->model.plugin))
        return false;

    struct error err;
    bool good = model_declare(&workload->model, &err) == STATUS_OK;
    if (!good)
        faults_add(faults, "model", "%s", err.message);
    return good;
}

static enum status check_stored(const struct tensor *tensor, const struct stored_tensor *stored, bool scan,
                                struct error *err)
{
    struct phrase shape = phrase_shape(tensor->shape, tensor->rank);
    if (!stored)
        return error_set(err, STATUS_INVALID, "is missing; the model needs the shape %s", shape.string);
    if (stored->rank != tensor->rank ||
        memcmp(stored->shape, tensor->shape, tensor->rank * sizeof(size_t)) != 0)
        return error_set(err, STATUS_INVALID, "has the shape %s, but the model needs %s",
                         phrase_shape(stored->shape, stored->rank).string, shape.string);
    if (scan && elements_find_unusable(stored->element, stored->data, stored->count) < stored->count)
        return error_set(err, STATUS_INVALID, "holds NaN or an infinite value");
    return STATUS_OK;
}

static void open_weights(struct workload *workload, bool scan, struct faults *faults)
{
    const char *path = workload->job->model->weights;
    struct safetensors *file = &workload->weights;
    struct error err;
    if (safetensors_open(path, file, &err) != STATUS_OK) {
        faults_add(faults, "model.weights", "%s", err.message);
        return;
    }

    bool *wanted = memory_new(file->count, sizeof *wanted);
    for (size_t i = 0; i < workload->model.tensor_count; i++) {
        const struct tensor *tensor = &workload->model.tensors[i];
        const struct stored_tensor *stored = safetensors_find(file, tensor->name);
        if (check_stored(tensor, stored, scan, &err) != STATUS_OK)
            faults_add(faults, "model.weights", "%s: tensor '%s' %s", path, tensor->name, err.message);
        if (stored)
            wanted[stored - file->tensors] = true;
    }
    for (size_t i = 0; i < file->count; i++)
        if (!wanted[i])
            faults_add(faults, "model.weights", "%s: tensor %s is not one of the model's", path,
                       phrase_quoted(file->tensors[i].name).string);
    free(wanted);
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
    workload->callbacks = memory_new(job->n_callbacks, sizeof *workload->callbacks);
    workload->callback_count = job->n_callbacks;
    for (size_t i = 0; i < job->n_callbacks; i++) {
        char *key = string_format("callbacks.%zu", i);
        open_plugin(job->callbacks[i], &plugin_kind_callback, (struct culprit){faults, key},
                    &workload->callbacks[i]);
        free(key);
    }
}

void workload_open(struct workload *workload, const JobSpec *job, bool scan, struct faults *faults)
{
    *workload = (struct workload){.job = job};
    check_machine(workload, faults);

    bool has_model = open_model(workload, faults);
    if (has_model && *job->model->weights)
        open_weights(workload, scan, faults);
    if (has_model && workload->model.is_cpu_only && strcmp(job->device, "cuda") == 0)
        faults_add(faults, "model.plugin", "%s runs only on the CPU; set device: cpu",
                   workload->model.plugin.title.string);

    const DataSpec *data = job->data;
    struct source_request request = {has_model ? &workload->model.format : NULL, scan, faults};
    dataset_open(&workload->train, data->train, data->n_train, job_lanes(job), "data.train", data->normalize,
                 &request);
    dataset_open(&workload->val, data->val, data->n_val, 1, "data.val", data->normalize, &request);
    workload_renew_callbacks(workload, faults);
}

void workload_close(struct workload *workload)
{
    close_callbacks(workload);
    dataset_close(&workload->val);
    dataset_close(&workload->train);
    safetensors_close(&workload->weights);
    model_free(&workload->model);
    *workload = (struct workload){0};
}
