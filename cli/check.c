/* `troupe check` and `troupe keys`. */
#include "cli/preflight.h"
#include "rpc/job/job.h"
#include "rpc/proto/message.h"

#include <inttypes.h>
#include <stdio.h>

static void print_memory(const char *what, size_t bytes, const char *note)
{
    printf("#   %-16s %10s%s\n", what, format_bytes(bytes).string, note);
}

static void print_estimates(const struct preflight *checked)
{
    printf("\n# %zu parameters, %zu training and %zu validation samples\n", checked->parameters,
           checked->train_samples, checked->val_samples);
    if (*checked->table)
        printf("# %s\n", checked->table);
    printf("# %" PRId64 " steps, %" PRId64 " to an epoch\n", checked->total_steps, checked->steps_per_epoch);
    printf("# memory per worker, beside its data:\n");
    print_memory("parameters", checked->memory.parameters,
                 checked->shares_parameters ? "  (its part of one shared copy)" : "");
    print_memory("gradients", checked->memory.gradients, "");
    print_memory("optimizer state", checked->memory.optimizer, "");
    if (checked->memory.extras > 0)
        print_memory("callbacks' state", checked->memory.extras, "");
    print_memory("activations", checked->memory.activations, "");
    print_memory("total", memory_total(checked->memory), "");
    print_memory("a checkpoint", checked->memory.checkpoint,
                 checked->spills_checkpoint ? "  (on the node's disk, while one is written)"
                                            : "  (more, on the host, while one is written)");
    if (checked->regroup_memory > 0)
        print_memory("a regroup", checked->regroup_memory + checked->memory.activations,
                     "  (the most in all, after the loss of one worker)");
}

static enum status check(const struct arguments *arguments, struct error *err)
{
    struct preflight checked;
    enum status status = preflight_check(arguments, 1, &checked, err);
    if (status != STATUS_OK)
        return status;

    struct text yaml = {0};
    job_write(checked.job, &yaml);
    fputs(text_string(&yaml), stdout);
    text_free(&yaml);
    if (checked.parameters > 0)
        print_estimates(&checked);
    message_free(checked.job);
    return STATUS_OK;
}

const struct command command_check = {
    .name = "check",
    .usage = "JOB.yaml [-r FILE] [--env NAME]... [--set KEY=VALUE]... [--resume FROM]",
    .summary = "checks a job, and prints it resolved, with its memory per worker",
    .details =
        "Checks the job file, its plugins, data and weights, and lists every fault. For a good job it prints\n"
        "the job with its defaults filled in, and the memory that each worker will need.",
    .flags = TAKES(SET) | TAKES(REQUIREMENTS) | TAKES(ENV) | TAKES(SECRET) | TAKES(RESUME),
    .operand_count = 1,
    .run = check,
};

static enum status keys(const struct arguments *arguments, struct error *err)
{
    (void)err;
    struct text reference = {0};
    job_describe_keys(arguments->values[FLAG_MARKDOWN] != NULL, &reference);
    fputs(text_string(&reference), stdout);
    text_free(&reference);
    return STATUS_OK;
}

const struct command command_keys = {
    .name = "keys",
    .usage = "[--markdown]",
    .summary = "lists the keys of a job file",
    .details = "Lists the keys of a job file, with their values, defaults and meanings.",
    .flags = TAKES(MARKDOWN),
    .run = keys,
};
