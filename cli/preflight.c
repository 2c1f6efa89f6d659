#include "cli/preflight.h"

#include "base/backtrace.h"
#include "base/plugin_search.h"
#include "base/process.h"
#include "cli/resume.h"
#include "rpc/job/env.h"
#include "rpc/job/job.h"
#include "rpc/job/secrets.h"
#include "rpc/job/values.h"
#include "rpc/proto/message.h"
#include "worker/checkpoint/shard_image.h"
#include "worker/collective/collective.h"
#include "worker/device/cpu/cpu.h"
#include "worker/device/gpu.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

size_t memory_total(struct memory_use use)
{
    return use.parameters + use.gradients + use.optimizer + use.extras + use.activations;
}

/* On one node. */
static size_t workers_on(size_t gpus, double each)
{
    return each < 1 ? gpus * (size_t)(1 / each + 1e-6) : gpus / (size_t)each;
}

/* With `device: auto`, each worker of a model gets a GPU if there are enough. */
static void deal_gpus(JobSpec *job, size_t nodes, struct workload *workload, struct diagnostics *diagnostics)
{
    bool is_wanted = job->resources->gpus > 0;
    bool is_welcome = workload->job && !workload->model.is_cpu_only && strcmp(job->device, "auto") == 0 &&
                      !node_find(diagnostics->document, "resources.gpus");
    if (diagnostics->count > 0 || !(is_wanted || (is_welcome && gpus_might_exist())))
        return;

    struct error err;
    struct gpus gpus;
    double each = is_wanted ? job->resources->gpus : 1;
    bool has_any = gpus_discover(&gpus, &err) == STATUS_OK;
    if (has_any && workers_on(gpus.count, each) * nodes >= (size_t)job->workers->max) {
        if (is_welcome && device_find("cuda", &workload->device, &err) == STATUS_OK)
            job_use_gpus(job);
        return;
    }

    if (has_any)
        error_format(&err,
                     "%" PRId64 " workers need %s each, and only %zu %s visible here (see `troupe doctor`)",
                     job->workers->max,
                     each < 1    ? "a part of a GPU"
                     : each == 1 ? "a GPU"
                                 : "several GPUs",
                     gpus.count * nodes, gpus.count * nodes == 1 ? "is" : "are");
    if (is_wanted)
        diagnostics_add(diagnostics,
                        has_any                                              ? "workers"
                        : node_find(diagnostics->document, "resources.gpus") ? "resources.gpus"
                                                                             : "device",
                        "%s", err.message);
    else
        fprintf(stderr, "warning: device: auto is the CPU: %s\n", err.message);
}

static size_t state_bytes(struct memory_use use)
{
    return use.parameters + use.optimizer + use.extras;
}

/* A worker has its old shards and its new ones until the regroup has ended, but no gradients. */
static size_t measure_regroup(const struct partition *partition, size_t min_workers, bool is_on_shared_memory)
{
    if (partition->world_size == min_workers || !partition_is_sharded(partition))
        return 0;

    struct partition smaller;
    partition_make(&smaller, partition->sharding, partition->world_size - 1, NULL);
    struct memory_use after = partition_memory(&smaller, 0, is_on_shared_memory);
    partition_free(&smaller);
    return state_bytes(after) +
           size_max(state_bytes(partition_memory(partition, 0, is_on_shared_memory)), after.gradients);
}

static void measure(const struct workload *workload, struct preflight *out)
{
    const JobSpec *job = workload->job;
    struct batching batching = workload_batching(workload, (size_t)job->workers->max);
    struct sharding sharding = workload_sharding(workload);
    struct partition partition;
    partition_make(&partition, &sharding, batching.world_size, NULL);

    out->parameters = workload->model.parameter_count;
    out->train_samples = workload->train.samples;
    out->val_samples = workload->val.samples;
    out->steps_per_epoch = batching.steps_per_epoch;
    out->total_steps = batching.total_steps;
    if (workload->schema.column_count > 0) {
        struct text description = {0};
        schema_describe(&workload->schema, &description);
        snprintf(out->table, sizeof out->table, "%s", description.data);
        text_free(&description);
    }

    const struct backend *backend =
        backend_find(strcmp(job->backend, "auto") == 0 ? "shm" : job->backend); /* as auto is on one node */
    bool is_on_shared_memory = workload->device->is_host && backend && backend_shares_replicated(backend);
    out->shares_parameters = is_on_shared_memory && partition_may_share_parameters(&partition);
    out->memory = partition_memory(&partition, 0, is_on_shared_memory);
    out->spills_checkpoint = sharding.zero_stage == 3 && shard_image_spills(out->memory.checkpoint);
    out->regroup_memory = measure_regroup(&partition, (size_t)job->workers->min, is_on_shared_memory);
    uint32_t narrow_type = workload_is_fused(workload) ? sharding.precision : TROUPE_FLOAT32;
    out->memory.activations = model_sample_bytes(&workload->model, narrow_type) * batching.micro_batch_size;
    partition_free(&partition);
}

struct excuses {
    const JobSpec *job;
    struct diagnostics *diagnostics;
    bool any;
};

static void excuse_if_absent(void *context, const char *key, char **path)
{
    struct excuses *excuses = context;
    if (job_uploads(excuses->job, *path) || path_exists(*path))
        return;
    diagnostics_suppress(excuses->diagnostics, key);
    excuses->any = true;
}

/* The dynamic loader reads its variables only as a process starts, so only the workers can load such a
 * plugin. */
static void excuse_if_unloadable(void *context, const char *key, char **path)
{
    struct excuses *excuses = context;
    if (fnmatch("*plugin", key, 0) != 0 || !path_exists(*path) ||
        plugin_load(*path, NULL, &(struct plugin){0}, &(struct error){0}) == STATUS_OK)
        return;
    diagnostics_suppress(excuses->diagnostics, key);
    excuses->any = true;
}

static bool guides_loader(const JobSpec *job)
{
    for (size_t i = 0; i < job->n_env + job->n_passed_env; i++)
        if (strncmp(i < job->n_env ? job->env[i] : job->passed_env[i - job->n_env], "LD_", strlen("LD_")) ==
            0)
            return true;
    return false;
}

/* Plugins see the job's `env`, as they will in a worker. What only the nodes can expand is left for them. */
static void open_workload(struct workload *workload, const JobSpec *job, struct diagnostics *diagnostics)
{
    struct strings changes = {0};
    for (size_t i = 0; i < job->n_passed_env; i++)
        strings_add(&changes, string_copy(job->passed_env[i]));
    env_expand(job->env, job->n_env, &changes, &(struct error){0});
    strings_add(&changes, NULL);
    char **ours = environ;
    const char **theirs = process_environment((const char *const *)changes.items);

    environ = (char **)theirs;
    workload_open(workload, job, true, diagnostics);
    environ = ours;
    free(theirs);
    strings_free(&changes);
}

/* A shell would have split it. */
static void check_program(const JobSpec *job, struct diagnostics *diagnostics)
{
    const char *word = job->n_command == 1 ? job->command[0] : "";
    char *path = path_join(job->folder, word);
    if (strchr(word, ' ') && *word != '/' && !path_exists(path))
        diagnostics_add(diagnostics, "command",
                        "%s is one word, and no program has that name; leave the quotes out, or put "
                        "`sh -c` before it",
                        format_quoted(word).string);
    free(path);
}

static void check_files(const JobSpec *job, struct diagnostics *diagnostics)
{
    for (size_t i = 0; i < job->n_files; i++)
        if (!path_exists(job->files[i]))
            diagnostics_add(diagnostics, "files",
                            "%s: there is no such file or folder, and globs are not expanded", job->files[i]);
}

/* A submitted job may name a file that only the nodes have. */
static void check_requirements(const JobSpec *job, bool runs_here, struct diagnostics *diagnostics)
{
    struct stat info;
    const char *file = job->requirements ? job->requirements->file : "";
    if (!*file || diagnostics_cover(diagnostics, "requirements"))
        return;

    bool exists = stat(file, &info) == 0;
    if (exists && !S_ISREG(info.st_mode))
        diagnostics_add(diagnostics, "requirements", "%s: is not a regular file", file);
    else if (!exists && (runs_here || job_uploads(job, file)))
        diagnostics_add(diagnostics, "requirements",
                        "%s: there is no such file; packages go in a list, as in requirements: [peft]", file);
}

static enum status check_job(JobSpec *job, const char *resume, size_t own_nodes,
                             struct diagnostics *diagnostics, struct preflight *out, struct error *err)
{
    struct workload workload = {0};
    struct excuses excuses = {job, diagnostics,
                              .any = diagnostics_cover(diagnostics, "command") || job->n_command > 0};
    bool has_model = !excuses.any, runs_here = own_nodes > 0;
    if (!runs_here) {
        diagnostics_suppress(diagnostics, "device");
        diagnostics_suppress(diagnostics, "backend");
        job_visit_paths(job, excuse_if_absent, &excuses);
    }
    if (guides_loader(job))
        job_visit_paths(job, excuse_if_unloadable, &excuses);
    secrets_take(job, diagnostics);
    check_program(job, diagnostics);
    check_files(job, diagnostics);
    check_requirements(job, runs_here, diagnostics);
    if (has_model)
        open_workload(&workload, job, diagnostics);
    if (runs_here)
        deal_gpus(job, own_nodes, &workload, diagnostics);
    else
        workload.device = &cpu_device;
    env_check(job, runs_here, diagnostics);
    if (has_model && diagnostics->count == 0 && !excuses.any &&
        workload_check_fusion(&workload, err) != STATUS_OK)
        diagnostics_add(diagnostics, "trainer.fused_kernels", "%s", err->message);

    if (has_model && diagnostics->count == 0 && !excuses.any)
        measure(&workload, out);
    enum status status =
        diagnostics->count == 0 && resume
            ? resume_choose(job, resume, runs_here, excuses.any ? NULL : &workload, out->total_steps, err)
            : STATUS_OK;
    workload_close(&workload);
    return status;
}

static char *setting_of_string(const char *key, const char *value)
{
    struct text setting = {0};
    text_printf(&setting, "%s=", key);
    value_write_string(value, &setting);
    return setting.data;
}

/* -n comes first. The path of -r is relative to our folder, and the key's to the job file's. */
void preflight_list_settings(const struct arguments *arguments, struct strings *settings)
{
    const char *const *values = arguments->values;
    const char *copies = values[FLAG_COPIES], *colon = copies ? strchr(copies, ':') : NULL;
    if (copies)
        strings_add(settings, colon ? string_format("workers={min: %.*s, max: %s}", (int)(colon - copies),
                                                    copies, colon + 1)
                                    : string_format("workers=%s", copies));
    for (size_t i = 0; i < arguments->lists[FLAG_SET].count; i++)
        strings_add(settings, string_copy(arguments->lists[FLAG_SET].items[i]));
    if (values[FLAG_JOB_NAME])
        strings_add(settings, setting_of_string("name", values[FLAG_JOB_NAME]));
    if (values[FLAG_TRACE])
        strings_add(settings, string_copy("trainer.trace=true"));

    char *requirements = values[FLAG_REQUIREMENTS] ? path_absolute(values[FLAG_REQUIREMENTS]) : NULL;
    if (requirements)
        strings_add(settings, setting_of_string("requirements", requirements));
    free(requirements);
}

void preflight_take_flags(JobSpec *job, const struct arguments *arguments, struct diagnostics *diagnostics)
{
    const char *file = arguments->values[FLAG_REQUIREMENTS];
    if (file && *file != '/')
        *APPEND(job->relative, job->n_relative) = path_absolute(file);
    if (arguments->lists[FLAG_REQUIREMENTS].count > 1)
        diagnostics_add_at(diagnostics, 0, "--requirements",
                           "takes one file, which may name others in lines such as `-r other.txt`");
    for (size_t i = 0; i < arguments->lists[FLAG_ENV].count; i++)
        env_pass(job, arguments->lists[FLAG_ENV].items[i], diagnostics);
    for (size_t i = 0; i < arguments->lists[FLAG_SECRET].count; i++)
        secrets_add(job, arguments->lists[FLAG_SECRET].items[i]);
}

JobSpec *preflight_read_job(const struct arguments *arguments, struct diagnostics *diagnostics)
{
    const char *copies = arguments->values[FLAG_COPIES];
    struct strings settings = {0};
    preflight_list_settings(arguments, &settings);
    JobSpec *job = job_read((struct job_text){copies ? "-n" : arguments->operands[0],
                                              .settings = (const char *const *)settings.items,
                                              .setting_count = settings.count,
                                              .command = copies ? arguments->operands : NULL},
                            diagnostics);
    strings_free(&settings);
    if (job)
        preflight_take_flags(job, arguments, diagnostics);
    return job;
}

enum status preflight_report(struct diagnostics *diagnostics, struct error *err)
{
    bool has_diagnostics = diagnostics->count > 0;
    if (has_diagnostics) {
        fprintf(stderr, "%s\n", text_string(&diagnostics->lines));
        err->message[0] = '\0';
    }
    diagnostics_free(diagnostics);
    return has_diagnostics ? STATUS_INVALID : STATUS_OK;
}

enum status preflight_check(const struct arguments *arguments, size_t own_nodes, struct preflight *out,
                            struct error *err)
{
    backtrace_watch_alone();
    plugin_path_make_absolute();
    struct diagnostics diagnostics = {0};
    JobSpec *job = preflight_read_job(arguments, &diagnostics);
    *out = (struct preflight){.job = job};

    enum status status =
        job ? check_job(job, arguments->values[FLAG_RESUME], own_nodes, &diagnostics, out, err)
            : STATUS_INVALID;
    if (preflight_report(&diagnostics, err) != STATUS_OK)
        status = STATUS_INVALID;
    if (status != STATUS_OK)
        message_free(job);
    return status;
}
