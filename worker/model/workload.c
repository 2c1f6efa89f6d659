#include "worker/model/workload.h"

#include "base/file.h"
#include "base/memory.h"
#include "rpc/job/job.h"
#include "rpc/job/outputs.h"
#include "worker/collective/collective.h"
#include "worker/device/fused.h"
#include "worker/model/model_config.h"
#include "worker/optim/optimizer.h"
#include "worker/plugin/job_plugin.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

static bool open_model(struct workload *workload, struct diagnostics *diagnostics)
{
    struct plugin *plugin = &workload->model.plugin;
    if (!job_plugin_open(workload->job->model, &plugin_kind_model, "model", diagnostics, plugin))
        return false;

    struct error err;
    bool good = model_declare(&workload->model, &err) == STATUS_OK;
    if (!good)
        diagnostics_add(diagnostics, "model", "%s", err.message);
    return good;
}

static void check_machine(struct workload *workload, struct diagnostics *diagnostics)
{
    const JobSpec *job = workload->job;
    struct error err;
    if (!diagnostics_cover(diagnostics, "device") &&
        device_find(job->device, &workload->device, &err) != STATUS_OK)
        diagnostics_add(diagnostics, "device", "%s", err.message);

    const struct device_backend *backend;
    if (!diagnostics_cover(diagnostics, "backend") && strcmp(job->backend, "auto") != 0 &&
        device_backend_find(job->backend, &backend, &err) != STATUS_OK)
        diagnostics_add(diagnostics, "backend", "%s", err.message);
}

static void close_callbacks(struct workload *workload)
{
    for (size_t i = 0; i < workload->callback_count; i++)
        plugin_destroy(&workload->callbacks[i]);
    free(workload->callbacks);
}

void workload_renew_callbacks(struct workload *workload, struct diagnostics *diagnostics)
{
    const JobSpec *job = workload->job;
    close_callbacks(workload);
    workload->callback_count = job->n_callbacks;
    workload->callbacks = memory_new(workload->callback_count, sizeof *workload->callbacks);
    job_plugin_open_callbacks(job, diagnostics, workload->callbacks);
}

static void list_tensor_states(struct workload *workload)
{
    for (size_t i = 0; i < workload->callback_count; i++) {
        const struct requested_options *asked = &workload->callbacks[i].options;
        for (size_t j = 0; j < asked->state_count; j++)
            *APPEND(workload->tensor_states, workload->tensor_state_count) = (struct extra_array){
                job_plugin_state_name(workload->callbacks, i, j), asked->states[j].starts_as_weights};
    }
}

static uint32_t precision_of(const struct workload *workload)
{
    const char *name = workload->job->trainer->precision;
    return strcmp(name, "bf16") == 0   ? TROUPE_BFLOAT16
           : strcmp(name, "fp16") == 0 ? TROUPE_FLOAT16
                                       : TROUPE_FLOAT32;
}

bool workload_is_fused(const struct workload *workload)
{
    return workload->job->trainer->fused_kernels && !workload->device->is_host &&
           precision_of(workload) != TROUPE_FLOAT32 && workload->model.has_narrow_buffers;
}

enum status workload_check_fusion(const struct workload *workload, struct error *err)
{
    if (!workload_is_fused(workload))
        return STATUS_OK;

    enum status status = workload->device->fused
                             ? workload->device->fused->load(err)
                             : error_set(err, STATUS_INVALID,
                                         "this build of troupe found no headers of cuDNN or cudnn-frontend");
    if (status != STATUS_OK)
        error_advise(err, "set trainer.fused_kernels to false to train without it");
    return status;
}

struct sharding workload_sharding(const struct workload *workload)
{
    const JobSpec *job = workload->job;
    return (struct sharding){
        .tensors = model_tensor_table(&workload->model),
        .kind = STATE_IN_ARRAYS,
        .moments = optimizer_moments(job->optimizer),
        .extras = workload->tensor_states,
        .extra_count = workload->tensor_state_count,
        .zero_stage = (int)job->trainer->zero_stage,
        .mirrors = (size_t)job->recovery->mirrors,
        .precision = precision_of(workload),
        .update_rounds = workload_is_fused(workload),
        .is_exact = job->trainer->exact,
        .is_on_host = workload->device->is_host,
    };
}

struct batching workload_batching(const struct workload *workload, size_t world_size)
{
    return batching_make(workload->job, &workload->train, &workload->val, world_size);
}

static void check_model(const struct workload *workload, struct diagnostics *diagnostics)
{
    const JobSpec *job = workload->job;
    const struct model *model = &workload->model;
    if (model->is_cpu_only && strcmp(job->device, "cuda") == 0)
        diagnostics_add(diagnostics, "model.plugin", "%s runs only on the CPU; set device: cpu",
                        model->plugin.title.string);
    if (model->is_cpu_only && precision_of(workload) != TROUPE_FLOAT32)
        diagnostics_add(diagnostics, "trainer.precision",
                        "%s reads its parameters itself, so they must be fp32", model->plugin.title.string);

    if (job->trainer->zero_stage == 3 && model->block_count == 0)
        diagnostics_add(diagnostics, "trainer.zero_stage",
                        "%s declares no blocks, which stage 3 gathers one at a time; "
                        "use stage 2, or have it call troupe_declare_block",
                        model->plugin.title.string);

    bool normalizes = job->data->normalize->mean != 0 || job->data->normalize->std != 1;
    if (model->format.is_sequence && normalizes && !diagnostics_cover(diagnostics, "data.normalize"))
        diagnostics_add(diagnostics, "data.normalize", "is not for tokens");
}

static void check_no_decay(const struct workload *workload, struct diagnostics *diagnostics)
{
    const OptimizerSpec *optimizer = workload->job->optimizer;
    const struct model *model = &workload->model;
    for (size_t i = 0; i < optimizer->n_no_decay; i++) {
        size_t tensor = 0;
        while (tensor < model->tensor_count &&
               fnmatch(optimizer->no_decay[i], model->tensors[tensor].name, 0) != 0)
            tensor++;
        if (tensor == model->tensor_count)
            diagnostics_add(diagnostics, "optimizer.no_decay",
                            "%s matches no tensor that is trained; a glob matches a whole name, such as %s, "
                            "so begin it with * or take it out",
                            format_quoted(optimizer->no_decay[i]).string, model->tensors[tensor - 1].name);
    }
}

void workload_open_model(struct workload *workload, const JobSpec *job, bool scan,
                         struct diagnostics *diagnostics)
{
    *workload = (struct workload){.job = job};
    check_machine(workload, diagnostics);
    if (!open_model(workload, diagnostics)) {
        workload->model.format = (struct sample_format){0};
        return;
    }

    if (*job->model->weights && !diagnostics_cover(diagnostics, "model.weights"))
        pretrained_open(&workload->weights, job->model->weights, &workload->model, scan, diagnostics);
    if (workload->weights.stored)
        model_config_adopt(&workload->model, &workload->weights.folder, diagnostics);
    check_model(workload, diagnostics);
}

static const TableSpec *table_settings(const JobSpec *job)
{
    static const TableSpec none = TABLE_SPEC__INIT;
    return job->data->table ? job->data->table : &none;
}

static bool has_tables(const JobSpec *job)
{
    const DataSpec *data = job->data;
    return job_first_table(data->train, data->n_train) || job_first_table(data->val, data->n_val);
}

void workload_recall_schema(struct workload *workload, bool will_train, struct diagnostics *diagnostics)
{
    const struct model_folder *folder = &workload->weights.folder;
    const DataSpec *data = workload->job->data;
    bool trains_on_tables = job_first_table(data->train, data->n_train);
    if (!workload->weights.stored || diagnostics_cover(diagnostics, "model.weights"))
        return;

    struct error err;
    if (pretrained_read_schema(&workload->weights, has_tables(workload->job), workload->model.format.outputs,
                               &workload->schema, &err) != STATUS_OK) {
        diagnostics_add(diagnostics, "model.weights", "%s", err.message);
        return;
    }

    /* Weights from elsewhere may be a mere starting point. Ours were trained on columns in some order. */
    bool is_mere_start = will_train && !model_folder_metadata(folder, WEIGHTS_FORMAT_KEY);
    if (workload->schema.column_count == 0 && trains_on_tables && !is_mere_start &&
        strcmp(table_settings(workload->job)->columns, "by_position") != 0)
        diagnostics_add(
            diagnostics, "model.weights",
            "%s names no columns or classes, and has no " OUTPUT_SCHEMA " beside it; put that there, or set "
            "data.table.columns to by_position if data.train has them in the order that the weights know",
            folder->path);
}

static struct source_request request_of(struct workload *workload, bool scan, struct diagnostics *diagnostics)
{
    const struct sample_format *format = &workload->model.format;
    return (struct source_request){.format = format->inputs ? format : NULL,
                                   .scan = scan,
                                   .diagnostics = diagnostics,
                                   .table = table_settings(workload->job),
                                   .schema = &workload->schema,
                                   .mapped = &workload->mapped_data};
}

void workload_open_train(struct workload *workload, bool scan, struct diagnostics *diagnostics)
{
    const DataSpec *data = workload->job->data;
    struct source_request request = request_of(workload, scan, diagnostics);
    request.is_training = true;
    dataset_open(&workload->train, data->train, data->n_train, job_lanes(workload->job), "data.train",
                 data->normalize, &request);
}

void workload_open_val(struct workload *workload, const char *key, bool scan, struct diagnostics *diagnostics)
{
    const DataSpec *data = workload->job->data;
    struct source_request request = request_of(workload, scan, diagnostics);
    dataset_open(&workload->val, data->val, data->n_val, 1, key, data->normalize, &request);
}

/* Quoting it in a header can double its size. */
static void check_schema(const struct workload *workload, struct diagnostics *diagnostics)
{
    enum { MAX_SCHEMA_BYTES = 32 << 20 };
    const TableSpec *settings = table_settings(workload->job);
    if (!has_tables(workload->job) && protobuf_c_message_get_packed_size(&settings->base) > 0 &&
        !diagnostics_cover(diagnostics, "data"))
        diagnostics_add(diagnostics, "data.table", "is for tables, and no source is one");
    if (diagnostics->count > 0 || workload->schema.column_count == 0)
        return;

    char *json = schema_to_json(&workload->schema, false);
    if (strlen(json) > MAX_SCHEMA_BYTES)
        diagnostics_add(diagnostics, "data.train",
                        "the names of its columns, categories and labels pass the limit of %s",
                        format_bytes(MAX_SCHEMA_BYTES).string);
    free(json);
}

void workload_open(struct workload *workload, const JobSpec *job, bool scan, struct diagnostics *diagnostics)
{
    workload_open_model(workload, job, scan, diagnostics);
    if (workload->model.format.inputs > 0)
        check_no_decay(workload, diagnostics);
    workload_recall_schema(workload, true, diagnostics);
    workload_open_train(workload, scan, diagnostics);
    workload_open_val(workload, "data.val", scan, diagnostics);
    check_schema(workload, diagnostics);
    workload_renew_callbacks(workload, diagnostics);
    list_tensor_states(workload);
}

void workload_close(struct workload *workload)
{
    close_callbacks(workload);
    for (size_t i = 0; i < workload->tensor_state_count; i++)
        free(workload->tensor_states[i].name);
    free(workload->tensor_states);
    dataset_close(&workload->val);
    dataset_close(&workload->train);
    schema_free(&workload->schema);
    mapped_files_free(&workload->mapped_data);
    pretrained_close(&workload->weights);
    model_free(&workload->model);
    *workload = (struct workload){0};
}
