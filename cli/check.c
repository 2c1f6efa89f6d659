/* `troupe check` and `troupe keys`. */
#include "cli/preflight.h"
#include "rpc/job/job.h"
#include "rpc/proto/message.h"

#include <inttypes.h>
#include <stdio.h>

static void print_memory(const char *what, size_t bytes, const char *note)
{
    printf("#   %-16s %10s%s\n", what, phrase_bytes(bytes).string, note);
}

static void print_estimates(const struct preflight *facts)
{
    printf("\n# %zu parameters, %zu training and %zu validation samples\n", facts->parameters,
           facts->train_samples, facts->val_samples);
    if (*facts->table)
        printf("# %s\n", facts->table);
    printf("# %" PRId64 " steps, %" PRId64 " to an epoch\n", facts->total_steps, facts->steps_per_epoch);
    printf("# memory per worker, beside its data:\n");
    print_memory("parameters", facts->memory.parameters,
                 facts->shares_parameters ? "  (its part of one shared copy)" : "");
    print_memory("gradients", facts->memory.gradients, "");
    print_memory("optimizer state", facts->memory.optimizer, "");
    print_memory("activations", facts->memory.activations, "");
    print_memory("total", memory_total(facts->memory), "");
    print_memory("a checkpoint", facts->memory.checkpoint, "  (more, on the host, while one is written)");
}

static enum status check(const struct arguments *arguments, struct error *err)
{
    struct preflight facts;
    enum status status = preflight_check(arguments, true, &facts, err);
    if (status != STATUS_OK)
        return status;

    struct text yaml = {0};
    job_write(facts.job, &yaml);
    fputs(text_string(&yaml), stdout);
    text_free(&yaml);
    if (facts.parameters > 0)
        print_estimates(&facts);
    message_free(facts.job);
    return STATUS_OK;
}

const struct command command_check = {
    .name = "check",
    .usage = "JOB.yaml [--set KEY=VALUE]... [--resume FROM]",
    .summary = "checks a job, and prints it resolved, with its memory per worker",
    .details =
        "Checks the job file, its plugins, data and weights, and lists every fault. For a good job it prints\n"
        "the job with its defaults filled in, and the memory that each worker will need.",
    .flags = TAKES(SET) | TAKES(RESUME),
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
