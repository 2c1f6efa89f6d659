/* What follows from a job's keys taken together: further defaults, and the combinations that are refused. */
#include "base/memory.h"
#include "rpc/job/job.h"
#include "rpc/job/keys.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const double adamw_weight_decay = 0.01;

static void resolve_optimizer(OptimizerSpec *optimizer, struct diagnostics *diagnostics)
{
    if (diagnostics_cover(diagnostics, "optimizer.name"))
        return;

    for (size_t i = 0; i < job_key_count; i++) {
        const struct key *key = &job_keys[i];
        if (!key_applies(key, optimizer->name) && node_find(diagnostics->document, key->name) &&
            !diagnostics_cover(diagnostics, key->name))
            diagnostics_add(diagnostics, key->name, "is not a setting of %s", optimizer->name);
    }

    if (optimizer->nesterov && optimizer->momentum == 0 &&
        !diagnostics_cover(diagnostics, "optimizer.momentum") &&
        !diagnostics_cover(diagnostics, "optimizer.nesterov"))
        diagnostics_add(diagnostics, "optimizer.nesterov", "needs optimizer.momentum above 0");
    if (strcmp(optimizer->name, "adamw") == 0 && !node_find(diagnostics->document, "optimizer.weight_decay"))
        optimizer->weight_decay = adamw_weight_decay;
}

static void resolve_device(JobSpec *job, struct diagnostics *diagnostics)
{
    if (diagnostics_cover(diagnostics, "device") || diagnostics_cover(diagnostics, "resources.gpus"))
        return;

    bool refuses_gpus = job->resources->gpus == 0 && node_find(diagnostics->document, "resources.gpus");
    bool wants_nccl = strcmp(job->backend, "nccl") == 0, is_auto = strcmp(job->device, "auto") == 0;
    if (refuses_gpus && strcmp(job->device, "cuda") == 0)
        diagnostics_add(diagnostics, "resources.gpus", "must be 1 with device: cuda");
    else if (job->resources->gpus > 1 && job->n_command == 0)
        diagnostics_add(diagnostics, "resources.gpus",
                        "must be 0 or 1 for a model; more workers use more GPUs");
    else if (wants_nccl && (refuses_gpus || strcmp(job->device, "cpu") == 0))
        diagnostics_add(diagnostics, "backend",
                        "nccl needs device: cuda (available on the CPU: auto, shm, gloo)");
    else if (is_auto ? wants_nccl || job->resources->gpus > 0 : strcmp(job->device, "cuda") == 0)
        job_use_gpus(job);
}

size_t job_lanes(const JobSpec *job)
{
    return job_is_by_file(job) && job->workers->max > 0 ? (size_t)job->workers->max : 1;
}

bool job_was_given(const JobSpec *job, const char *key)
{
    return strings_have(&(struct strings){job->given, job->n_given}, key);
}

bool job_is_by_file(const JobSpec *job)
{
    return strcmp(job->data->shard, "by_file") == 0;
}

static void resolve_sharding(const JobSpec *job, struct diagnostics *diagnostics)
{
    if (diagnostics_cover(diagnostics, "data.shard") || diagnostics_cover(diagnostics, "join"))
        return;

    if (!job_is_by_file(job) && strcmp(job->join->divide_by, "samples") != 0)
        diagnostics_add(diagnostics, "join.divide_by", "%s needs data.shard: by_file", job->join->divide_by);
    if (!job_is_by_file(job) && job->join->throw_on_early_termination)
        diagnostics_add(diagnostics, "join.throw_on_early_termination", "needs data.shard: by_file");
    if ((size_t)job->trainer->batch_size % job_lanes(job) != 0)
        diagnostics_add(diagnostics, "trainer.batch_size",
                        "with data.shard: by_file it must be a multiple of the %zu workers, and %" PRId64
                        " is not",
                        job_lanes(job), job->trainer->batch_size);
}

void job_use_gpus(JobSpec *job)
{
    free(job->device);
    job->device = string_copy("cuda");
    job->resources->gpus += job->resources->gpus == 0;
}

static void resolve_exactness(const JobSpec *job, struct diagnostics *diagnostics)
{
    if (job->trainer->exact && !job->trainer->micro_batch_size &&
        !diagnostics_cover(diagnostics, "trainer.micro_batch_size"))
        diagnostics_add(diagnostics, "trainer.exact",
                        "needs trainer.micro_batch_size, which is the unit that workers are dealt");
    if (job->trainer->exact && job_is_by_file(job))
        diagnostics_add(diagnostics, "trainer.exact", "needs data.shard: by_sample");
}

/* Shared memory reaches no further than one node. */
static void resolve_placement(JobSpec *job, struct diagnostics *diagnostics)
{
    for (size_t i = 0; i < job->n_labels; i++)
        if (strchr(job->labels[i], '\n'))
            diagnostics_add(diagnostics, "labels", "a value must be one line");
    if (strcmp(job->backend, "shm") == 0 && strstr(job->placement, "spread") && job->workers->max > 1)
        diagnostics_add(diagnostics, "backend", "shm needs all workers on one node, and placement is %s",
                        job->placement);
}

static void resolve_training(JobSpec *job, struct diagnostics *diagnostics)
{
    resolve_exactness(job, diagnostics);
    if (job->requirements && !diagnostics_cover(diagnostics, "requirements"))
        diagnostics_add(diagnostics, "requirements", "is for a command, and this job's model runs no Python");
    if (job->workers->min < job->workers->max && !node_find(diagnostics->document, "recovery.mirrors"))
        job->recovery->mirrors = 1;

    if (!job->trainer->max_epochs && !job->trainer->max_steps &&
        !diagnostics_cover(diagnostics, "trainer.max_epochs") &&
        !diagnostics_cover(diagnostics, "trainer.max_steps"))
        diagnostics_add(diagnostics, "trainer.max_epochs", "is required, unless trainer.max_steps is set");
}

static void resolve_command(JobSpec *job, struct diagnostics *diagnostics)
{
    const struct node *command = node_find(diagnostics->document, "command");
    if ((job->n_command == 0 || !*job->command[0]) && !diagnostics_cover(diagnostics, "command"))
        diagnostics_add(diagnostics, "command", "needs a program");
    else if (command->kind == NODE_SCALAR && strchr(command->text, ' '))
        diagnostics_add(diagnostics, "command",
                        "expected a list, as in [python, train.py]; for a shell's line, [sh, -c, LINE]");
    if (!node_find(diagnostics->document, "recovery.max_restarts"))
        job->recovery->max_restarts = 0;
}

void job_resolve(JobSpec *job, struct diagnostics *diagnostics)
{
    resolve_device(job, diagnostics);
    resolve_placement(job, diagnostics);
    resolve_optimizer(job->optimizer, diagnostics);
    resolve_sharding(job, diagnostics);
    if (node_find(diagnostics->document, "command"))
        resolve_command(job, diagnostics);
    else
        resolve_training(job, diagnostics);
}
