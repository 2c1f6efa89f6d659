#include "worker/train/facts.h"

#include "rpc/job/job.h"
#include "rpc/proto/message.h"
#include "worker/device/cpu/cpu.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_DIFFERENCES = 4 };

/* Takes both strings. */
static Fact *fact_create(char *name, char *value)
{
    Fact *fact = message_create(&fact__descriptor);
    fact->name = name;
    fact->value = value;
    return fact;
}

#define NOTE(message, name, ...) \
    (*MESSAGE_APPEND(message, facts) = fact_create(name, string_format(__VA_ARGS__)))

static void gather_model(const struct model *model, TrainerState *state)
{
    NOTE(state, string_copy("model.plugin"), "%s", model->plugin.entry->name);
    for (size_t i = 0; i < model->plugin.options.count; i++) {
        const struct question *option = &model->plugin.options.items[i];
        if (strcmp(option->name, "recompute") != 0) /* which trades memory for time, and changes no result */
            NOTE(state, string_format("model.%s", option->name), "%s", text_string(&option->answer));
    }
    for (size_t i = 0; i < model->tensor_count; i++) {
        const struct tensor *tensor = &model->tensors[i];
        NOTE(state, string_format("the model's tensor %zu", i), "%s %s", tensor->name,
             phrase_shape(tensor->shape, tensor->rank).string);
    }
}

static Fact *describe_data(const char *key, const struct dataset *data)
{
    return fact_create(string_copy(key), string_format("%zu samples with the digest %016" PRIx64,
                                                       data->samples, dataset_digest(data, DIGEST_SAMPLE)));
}

/* Of the bytes that the first digest leaves out. Checkpoints of the first release have only that one. */
static Fact *describe_rest(const char *key, const struct dataset *data)
{
    return fact_create(string_format("%s's second digest", key),
                       string_format("%016" PRIx64, dataset_digest(data, DIGEST_REST)));
}

/* Other data may follow a checkpoint, but not if its weights would then stand for other things. */
static void gather_schema(const struct schema *schema, TrainerState *state)
{
    if (schema->column_count == 0)
        return;
    NOTE(state, string_copy("the digest of the table's columns and categories, in their order,"),
         "%016" PRIx64, schema_digest_inputs(schema));
    NOTE(state, string_copy("the digest of the table's labels"), "%016" PRIx64,
         schema_digest_classes(schema));
}

/* A step's number must go on meaning the same samples. */
static void gather_order(const struct workload *workload, TrainerState *state)
{
    const JobSpec *job = workload->job;
    *MESSAGE_APPEND(state, facts) = describe_data("data.train", &workload->train);
    *MESSAGE_APPEND(state, facts) = describe_rest("data.train", &workload->train);
    NOTE(state, string_copy("data.normalize"), "{mean: %s, std: %s}",
         phrase_number(job->data->normalize->mean).string, phrase_number(job->data->normalize->std).string);
    NOTE(state, string_copy("data.shard"), "%s", job->data->shard);
    NOTE(state, string_copy("data.shuffle"), "%s", job->data->shuffle ? "true" : "false");
    NOTE(state, string_copy("the count of lanes (workers, with by_file)"), "%zu", job_lanes(job));
    NOTE(state, string_copy("trainer.batch_size"), "%" PRId64, job->trainer->batch_size);
    NOTE(state, string_copy("trainer.seed"), "%" PRId64, job->trainer->seed);
}

static Fact *describe_plugin(char *key, const struct plugin *plugin)
{
    struct text table = {0};
    text_printf(&table, "%s (ABI %d.%d; hooks", plugin->entry->name, plugin->entry->abi_major,
                plugin->entry->abi_minor);
    for (size_t i = 0; i < plugin->kind->hook_count; i++)
        if (plugin->table.hooks[i].function)
            text_printf(&table, " %s%s", plugin->kind->hooks[i].name,
                        plugin->table.hooks[i].form ? "+outputs" : "");
    text_printf(&table, ")");
    return fact_create(key, table.data);
}

void facts_gather(const struct workload *workload, Course *course)
{
    const OptimizerSpec *optimizer = workload->job->optimizer;
    MESSAGE_CLEAR(course->state, facts);
    gather_model(&workload->model, course->state);
    gather_schema(&workload->schema, course->state);
    gather_order(workload, course->state);
    NOTE(course->state, string_copy("optimizer.name"), "%s%s", optimizer->name,
         optimizer->momentum > 0 ? " with momentum" : "");

    MESSAGE_CLEAR(course, facts);
    *MESSAGE_APPEND(course, facts) = describe_data("data.val", &workload->val);
    *MESSAGE_APPEND(course, facts) = describe_rest("data.val", &workload->val);
    *MESSAGE_APPEND(course, facts) = describe_plugin(string_copy("model"), &workload->model.plugin);
    if (workload->job->trainer->exact && workload->device->is_host) {
        struct text kernels = {0};
        cpu_name_kernels(&kernels);
        *MESSAGE_APPEND(course, facts) =
            fact_create(string_copy("the label " JOB_KERNELS_LABEL), kernels.data);
    }
    NOTE(course, string_copy("the count of callbacks"), "%zu", workload->callback_count);
    for (size_t i = 0; i < workload->callback_count; i++)
        *MESSAGE_APPEND(course, facts) =
            describe_plugin(string_format("callbacks.%zu", i), &workload->callbacks[i]);
}

/* They are nearly always in the same order, so `hint` is tried first. */
static const char *value_of(Fact *const *facts, size_t count, const char *name, size_t hint)
{
    for (size_t i = 0; i < count; i++)
        if (strcmp(facts[(hint + i) % count]->name, name) == 0)
            return facts[(hint + i) % count]->value;
    return NULL;
}

/* A fact that only we have is passed over: a later release, or a model's new option, may add some. */
bool facts_compare(Fact *const *ours, size_t count, Fact *const *theirs, size_t their_count,
                   const char *there, struct text *out)
{
    size_t differences = 0;
    for (size_t i = 0; i < their_count && differences < MOST_DIFFERENCES; i++) {
        const char *value = value_of(ours, count, theirs[i]->name, i);
        if (!value || strcmp(value, theirs[i]->value) != 0)
            text_printf(out, "%s%s is %s here, but %s %s", differences++ ? "; " : "", theirs[i]->name,
                        value ? value : "absent", theirs[i]->value, there);
    }
    return differences == 0;
}

static bool is_about_data(const Fact *fact)
{
    return strncmp(fact->name, "data.", strlen("data.")) == 0;
}

/* Compares those of a checkpoint's facts that are about the data, or those that are not. */
static bool compare_stored(const Course *ours, const TrainerState *stored, bool of_data, struct text *out)
{
    Fact **chosen = NULL;
    size_t count = 0;
    for (size_t i = 0; i < stored->n_facts; i++)
        if (is_about_data(stored->facts[i]) == of_data)
            *APPEND(chosen, count) = stored->facts[i];
    bool is_same =
        facts_compare(ours->state->facts, ours->state->n_facts, chosen, count, "in the checkpoint", out);
    free(chosen);
    return is_same;
}

bool facts_have_same_data(const Course *ours, const TrainerState *stored)
{
    struct text differences = {0};
    bool is_same = compare_stored(ours, stored, true, &differences);
    text_free(&differences);
    return is_same;
}

enum status facts_check_stored(const JobSpec *job, const Course *ours, const struct checkpoint *checkpoint,
                               struct error *err)
{
    const TrainerState *stored = checkpoint->state;
    struct text differences = {0};
    bool is_same = compare_stored(ours, stored, false, &differences);
    if (is_same && stored->n_tensor_steps != ours->n_users)
        text_printf(&differences, "the model has %zu tensors here, but %zu in the checkpoint", ours->n_users,
                    stored->n_tensor_steps);
    else if (is_same && !job->checkpoint->resume_on_other_data &&
             !compare_stored(ours, stored, true, &differences))
        text_printf(&differences, "; if that is meant, set checkpoint.resume_on_other_data");

    enum status status = differences.length == 0 ? STATUS_OK
                                                 : error_set(err, STATUS_INVALID, "%s is of another job: %s",
                                                             checkpoint->folder, differences.data);
    text_free(&differences);
    return status;
}

static void describe_facts_of_data(Fact *const *facts, size_t count, struct text *out)
{
    for (size_t i = 0; i < count; i++)
        if (is_about_data(facts[i]))
            text_printf(out, "%s\n", facts[i]->value);
}

char *facts_describe_data(const Course *ours)
{
    struct text text = {0};
    describe_facts_of_data(ours->state->facts, ours->state->n_facts, &text);
    describe_facts_of_data(ours->facts, ours->n_facts, &text);
    return text.data;
}

enum status facts_check_data(const struct workload *workload, const Course *ours, const char *first,
                             struct error *err)
{
    char *now = facts_describe_data(ours);
    bool is_same = !*first || strcmp(now, first) == 0;
    free(now);
    if (is_same)
        return STATUS_OK;

    struct text paths = {0};
    const DataSpec *data = workload->job->data;
    for (size_t i = 0; i < data->n_train + data->n_val; i++) {
        const SourceSpec *source = i < data->n_train ? data->train[i] : data->val[i - data->n_train];
        text_printf(&paths, "%s%s%s%s", i ? ", " : ": ", job_source_path(source), *source->y ? ", " : "",
                    source->y);
    }
    error_format(err, "data.train or data.val has changed since the job began%s", text_string(&paths));
    text_free(&paths);
    return STATUS_FAILED;
}
