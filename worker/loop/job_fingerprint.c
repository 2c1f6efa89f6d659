#include "worker/loop/job_fingerprint.h"

#include "rpc/job/job.h"
#include "rpc/proto/message.h"
#include "worker/device/cpu/cpu.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Takes both strings. */
static FingerprintItem *item_create(char *name, char *value)
{
    FingerprintItem *item = message_create(&fingerprint_item__descriptor);
    item->name = name;
    item->value = value;
    return item;
}

#define NOTE(list, name, ...) (*MESSAGE_APPEND(out, list) = item_create(name, string_format(__VA_ARGS__)))

static void note_model(const struct model *model, Fingerprint *out)
{
    NOTE(stored, string_copy("model.plugin"), "%s", model->plugin.entry->name);
    for (size_t i = 0; i < model->plugin.options.count; i++) {
        const struct requested_option *option = &model->plugin.options.items[i];
        if (strcmp(option->name, "recompute") != 0) /* which trades memory for time, and changes no result */
            NOTE(stored, string_format("model.%s", option->name), "%s", text_string(&option->value));
    }
    for (size_t i = 0; i < model->tensor_count; i++) {
        const struct tensor *tensor = &model->tensors[i];
        NOTE(stored, string_format("the model's tensor %zu", i), "%s %s", tensor->name,
             format_shape(tensor->shape, tensor->rank).string);
    }
}

static FingerprintItem *describe_data(const char *key, const struct dataset *data)
{
    return item_create(string_copy(key), string_format("%zu samples with the digest %016" PRIx64,
                                                       data->samples, dataset_digest(data, DIGEST_SAMPLE)));
}

/* Of the bytes that the first digest leaves out. Checkpoints of the first release have only that one. */
static FingerprintItem *describe_rest(const char *key, const struct dataset *data)
{
    return item_create(string_format("%s's second digest", key),
                       string_format("%016" PRIx64, dataset_digest(data, DIGEST_REST)));
}

/* Other data may follow a checkpoint, but not if its weights would then stand for other things. */
static void note_schema(const struct schema *schema, Fingerprint *out)
{
    if (schema->column_count == 0)
        return;
    NOTE(stored, string_copy("the digest of the table's columns and categories, in their order,"),
         "%016" PRIx64, schema_digest_inputs(schema));
    NOTE(stored, string_copy("the digest of the table's labels"), "%016" PRIx64,
         schema_digest_classes(schema));
}

/* A step's number must go on meaning the same samples. */
static void note_order(const struct workload *workload, Fingerprint *out)
{
    const JobSpec *job = workload->job;
    *MESSAGE_APPEND(out, stored) = describe_data("data.train", &workload->train);
    *MESSAGE_APPEND(out, stored) = describe_rest("data.train", &workload->train);
    NOTE(stored, string_copy("data.normalize"), "{mean: %s, std: %s}",
         format_number(job->data->normalize->mean).string, format_number(job->data->normalize->std).string);
    NOTE(stored, string_copy("data.shard"), "%s", job->data->shard);
    NOTE(stored, string_copy("data.shuffle"), "%s", job->data->shuffle ? "true" : "false");
    NOTE(stored, string_copy("the count of lanes (workers, with by_file)"), "%zu", job_lanes(job));
    NOTE(stored, string_copy("trainer.batch_size"), "%" PRId64, job->trainer->batch_size);
    NOTE(stored, string_copy("trainer.seed"), "%" PRId64, job->trainer->seed);
}

static FingerprintItem *describe_plugin(char *key, const struct plugin *plugin)
{
    struct text table = {0};
    text_printf(&table, "%s (ABI %d.%d; hooks", plugin->entry->name, plugin->entry->abi_major,
                plugin->entry->abi_minor);
    for (size_t i = 0; i < plugin->kind->hook_count; i++)
        if (plugin->table.hooks[i].function)
            text_printf(&table, " %s%s", plugin->kind->hooks[i].name,
                        plugin->table.hooks[i].form ? "+outputs" : "");
    for (size_t i = 0; i < plugin->options.state_count; i++)
        text_printf(&table, "; tensor state %s", plugin->options.states[i].name);
    text_printf(&table, ")");
    return item_create(key, table.data);
}

Fingerprint *job_fingerprint_make(const struct workload *workload)
{
    const OptimizerSpec *optimizer = workload->job->optimizer;
    Fingerprint *out = message_create(&fingerprint__descriptor);
    note_model(&workload->model, out);
    note_schema(&workload->schema, out);
    note_order(workload, out);
    NOTE(stored, string_copy("optimizer.name"), "%s%s", optimizer->name,
         optimizer->momentum > 0 ? " with momentum" : "");

    *MESSAGE_APPEND(out, transient) = describe_data("data.val", &workload->val);
    *MESSAGE_APPEND(out, transient) = describe_rest("data.val", &workload->val);
    *MESSAGE_APPEND(out, transient) = describe_plugin(string_copy("model"), &workload->model.plugin);
    if (workload->job->trainer->exact && workload->device->is_host) {
        struct text kernels = {0};
        cpu_name_kernels(&kernels);
        *MESSAGE_APPEND(out, transient) =
            item_create(string_copy("the label " JOB_KERNELS_LABEL), kernels.data);
    }
    NOTE(transient, string_copy("the count of callbacks"), "%zu", workload->callback_count);
    for (size_t i = 0; i < workload->callback_count; i++)
        *MESSAGE_APPEND(out, transient) =
            describe_plugin(string_format("callbacks.%zu", i), &workload->callbacks[i]);
    return out;
}

/* Comparing */

static bool is_about_data(const FingerprintItem *item)
{
    return strncmp(item->name, "data.", strlen("data.")) == 0;
}

/* Compares those of a checkpoint's items that are about the data, or those that are not. */
static bool compare_stored(const Fingerprint *ours, const TrainerState *stored, bool of_data,
                           struct text *out)
{
    FingerprintItem **chosen = NULL;
    size_t count = 0;
    for (size_t i = 0; i < stored->n_fingerprint; i++)
        if (is_about_data(stored->fingerprint[i]) == of_data)
            *APPEND(chosen, count) = stored->fingerprint[i];
    bool is_same = fingerprint_compare(fingerprint_stored(ours), (struct fingerprint_items){chosen, count},
                                       "in the checkpoint", out);
    free(chosen);
    return is_same;
}

bool job_fingerprint_has_same_data(const Fingerprint *ours, const TrainerState *stored)
{
    struct text differences = {0};
    bool is_same = compare_stored(ours, stored, true, &differences);
    text_free(&differences);
    return is_same;
}

static enum status check_end(const TrainerState *stored, int64_t total_steps, struct error *err)
{
    if (stored->step <= total_steps)
        return STATUS_OK;
    return error_set(err, STATUS_INVALID,
                     "the checkpoint is of step %" PRId64 ", and the job ends at step %" PRId64
                     "; " ADVICE_TO_TRAIN_ON,
                     stored->step, total_steps);
}

enum status job_fingerprint_check_checkpoint(const struct workload *workload, const Fingerprint *ours,
                                             const struct checkpoint *checkpoint, struct error *err)
{
    const TrainerState *stored = checkpoint->state;
    struct text differences = {0};
    bool is_same = compare_stored(ours, stored, false, &differences);
    if (is_same && stored->n_tensor_steps != workload->model.tensor_count)
        text_printf(&differences, "the model has %zu tensors here, but %zu in the checkpoint",
                    workload->model.tensor_count, stored->n_tensor_steps);
    else if (is_same && !workload->job->checkpoint->resume_on_other_data &&
             !compare_stored(ours, stored, true, &differences))
        text_printf(&differences, "; if that is meant, set checkpoint.resume_on_other_data");

    enum status status = differences.length == 0
                             ? check_end(stored, workload_batching(workload, 1).total_steps, err)
                             : error_set(err, STATUS_INVALID, "%s is of another job: %s", checkpoint->folder,
                                         differences.data);
    text_free(&differences);
    return status;
}

static void list_data(struct fingerprint_items list, struct text *out)
{
    for (size_t i = 0; i < list.count; i++)
        if (is_about_data(list.items[i]))
            text_printf(out, "%s\n", list.items[i]->value);
}

char *job_fingerprint_describe_data(const Fingerprint *ours)
{
    struct text text = {0};
    list_data(fingerprint_stored(ours), &text);
    list_data(fingerprint_transient(ours), &text);
    return text.data;
}

enum status job_fingerprint_check_data(const JobSpec *job, const Fingerprint *ours, const char *first,
                                       struct error *err)
{
    char *now = job_fingerprint_describe_data(ours);
    bool is_same = !*first || strcmp(now, first) == 0;
    free(now);
    if (is_same)
        return STATUS_OK;

    struct text paths = {0};
    const DataSpec *data = job->data;
    for (size_t i = 0; i < data->n_train + data->n_val; i++) {
        const SourceSpec *source = i < data->n_train ? data->train[i] : data->val[i - data->n_train];
        text_printf(&paths, "%s%s%s%s", i ? ", " : ": ", job_source_path(source), *source->y ? ", " : "",
                    source->y);
    }
    error_format(err, "data.train or data.val has changed since the job began%s", text_string(&paths));
    text_free(&paths);
    return STATUS_FAILED;
}
