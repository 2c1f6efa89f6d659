#include "rpc/job/keywords.h"

#include "rpc/job/document.h"
#include "rpc/job/keys.h"
#include "rpc/proto/message.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct resolution {
    const JobSpec *command;
    const struct keywords *keys;
    JobSpec *job;
    struct diagnostics diagnostics; /* has the program's document */
};

/* The others took effect when the job was placed and started. */
static bool is_open_to_programs(const struct key *key)
{
    return key_is_for_models(key) || strcmp(key->name, "device") == 0 ||
           strncmp(key->name, "recovery.", strlen("recovery.")) == 0;
}

/* As YAML. The caller frees it. */
static char *value_of(const JobSpec *job, const struct key *key)
{
    struct text value = {0};
    key->type->write(key, key_field(key, (ProtobufCMessage *)job), &value); /* no section is missing */
    return text_release(&value);
}

/* Advice */

void command_advise_launch(const JobSpec *command, const char *verb, const char *setting, struct text *out)
{
    text_printf(out, "troupe %s -n %" PRId64, verb, command->workers->min);
    if (command->workers->max > command->workers->min)
        text_printf(out, ":%" PRId64, command->workers->max);
    if (setting) {
        text_printf(out, " --set");
        text_add_shell_word(out, setting);
    }
    text_printf(out, " --");
    for (size_t i = 0; i < command->n_command; i++)
        text_add_shell_word(out, command->command[i]);
}

static void refuse_late_key(struct resolution *resolution, const struct key *key, const char *value)
{
    bool is_workers = strcmp(key->name, "workers") == 0;
    JobSpec launched = *resolution->command;
    launched.workers = is_workers ? resolution->job->workers : launched.workers;

    struct text line = {0};
    char *setting = is_workers ? NULL : string_format("%s=%s", key->name, value);
    command_advise_launch(&launched, resolution->keys->verb, setting, &line);
    diagnostics_add(&resolution->diagnostics, key->name,
                    "a program cannot change this once its job has started; start it with `%s`", line.data);
    free(setting);
    text_free(&line);
}

/* Resolving */

/* The two jobs exchange their values of that key. */
static void swap_values(const struct key *key, JobSpec *a, JobSpec *b)
{
    struct field left = key_field(key, &a->base), right = key_field(key, &b->base);
    char value[sizeof(int64_t)];
    memcpy(value, left.value, left.size);
    memcpy(left.value, right.value, left.size);
    memcpy(right.value, value, left.size);
    if (left.count) {
        size_t count = *left.count;
        *left.count = *right.count;
        *right.count = count;
    }
}

static void check_key(struct resolution *resolution, const struct key *key, bool is_keyword)
{
    bool is_given = job_was_given(resolution->command, key->name);
    if (diagnostics_cover(&resolution->diagnostics, key->name))
        return;

    if (key_is_for_models(key) && (is_given || is_keyword) &&
        !strings_have(&resolution->keys->accepted, key->name)) {
        diagnostics_add(&resolution->diagnostics, key->name,
                        "this program does not act on it; remove it from %s",
                        is_keyword ? "the program's keywords" : "--set or the job file");
    } else if (is_keyword && !is_given && !is_open_to_programs(key)) {
        char *wanted = value_of(resolution->job, key), *actual = value_of(resolution->command, key);
        if (strcmp(wanted, actual) != 0)
            refuse_late_key(resolution, key, wanted);
        free(actual);
        free(wanted);
    }
}

/* `resolution->job` gets the program's keywords and the defaults, with no regard to the command. */
static void read_keywords(struct resolution *resolution)
{
    struct diagnostics *diagnostics = &resolution->diagnostics;
    JobSpec *job = resolution->job = message_create(&job_spec__descriptor);
    job->folder = string_copy(resolution->keys->folder);
    for (const struct key *key = job_keys; key < job_keys + job_key_count; key++) {
        const struct node *node = node_find(diagnostics->document, key->name);
        key_read(&(struct key_reader){diagnostics, job}, key, node);
        check_key(resolution, key, node != NULL);
    }
    if (!node_find(diagnostics->document, "recovery.mirrors"))
        job->recovery->mirrors = 1;
}

static void resolve_device(JobSpec *job, struct diagnostics *diagnostics)
{
    if (strcmp(job->device, "auto") == 0) {
        free(job->device);
        job->device = string_copy(job->resources->gpus > 0 ? "cuda" : "cpu");
    }
    if (strcmp(job->backend, "nccl") == 0 && strcmp(job->device, "cuda") != 0)
        diagnostics_add(diagnostics, "backend",
                        "nccl needs device: cuda (available on the CPU: auto, shm, gloo)");
}

static JobSpec *merge(struct resolution *resolution)
{
    JobSpec *job = message_copy(resolution->command);
    for (const struct key *key = job_keys; key < job_keys + job_key_count; key++)
        if (is_open_to_programs(key) && !job_was_given(job, key->name))
            swap_values(key, job, resolution->job);
    resolve_device(job, &resolution->diagnostics);

    const struct strings *accepted = &resolution->keys->accepted;
    for (size_t i = 0; resolution->command->n_accepted == 0 && i < accepted->count; i++)
        *MESSAGE_APPEND(job, accepted) = string_copy(accepted->items[i]);
    return job;
}

enum status keywords_resolve(const JobSpec *command, const struct keywords *keys, JobSpec **out,
                             struct error *err)
{
    struct resolution resolution = {command, keys, .job = NULL};
    struct diagnostics *diagnostics = &resolution.diagnostics;
    diagnostics->document = document_parse(keys->text, strlen(keys->text), diagnostics);
    if (diagnostics->document)
        keys_check_names(diagnostics);
    if (diagnostics->document && !diagnostics_cover(diagnostics, "*"))
        read_keywords(&resolution);
    JobSpec *job = diagnostics->count == 0 ? merge(&resolution) : NULL;

    enum status status = diagnostics_status(diagnostics, err);
    if (status == STATUS_OK)
        *out = job;
    else
        message_free(job);
    message_free(resolution.job);
    diagnostics_free(diagnostics);
    return status;
}

enum status keywords_compare(const JobSpec *first, const JobSpec *later, struct error *err)
{
    enum status status = STATUS_OK;
    for (const struct key *key = job_keys; status == STATUS_OK && key < job_keys + job_key_count; key++) {
        char *theirs = value_of(first, key), *ours = value_of(later, key);
        if (strcmp(theirs, ours) != 0)
            status = error_set(err, STATUS_INVALID,
                               "%s: is %s in this worker's program and %s in an earlier one's; every worker "
                               "must pass the same keywords",
                               key->name, *ours ? ours : "not set", *theirs ? theirs : "not set");
        free(ours);
        free(theirs);
    }
    return status;
}

void command_list_training_keys(const JobSpec *command, struct text *out)
{
    for (const struct key *key = job_keys; key < job_keys + job_key_count; key++)
        if (key_is_for_models(key) && job_was_given(command, key->name))
            text_printf(out, "%s%s", out->length > 0 ? ", " : "", key->name);
    if (*command->resume || command->resumed_case == JOB_SPEC__RESUMED_RESUMED_STEP)
        text_printf(out, "%s--resume", out->length > 0 ? ", " : "");
}
