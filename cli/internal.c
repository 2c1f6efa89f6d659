/* The processes that `troupe run` is made of. These commands are no interface: troupe starts them. */
#include "base/process.h"
#include "base/scalar.h"
#include "cli/command.h"
#include "scheduler/scheduler.h"
#include "worker/node/agent.h"
#include "worker/train/executor.h"

#include <stdio.h>
#include <string.h>

#define DETAILS "One of the processes of `troupe run`, which starts it."

static enum status read_count(const char *text, int64_t *out, struct error *err)
{
    return scalar_integer(text, 0, INT32_MAX, out, err) ? STATUS_OK : STATUS_INVALID;
}

static enum status run_scheduler(const struct arguments *arguments, struct error *err)
{
    struct scheduler_settings settings = {.results = arguments->operands[0], .ready_fd = PROCESS_EXTRA_FD};
    enum status status = contact_import(&settings.contact, err);
    return status == STATUS_OK ? scheduler_serve(&settings, err) : status;
}

const struct command command_scheduler = {
    .name = "_scheduler", .usage = "RESULTS", .details = DETAILS, .operand_count = 1, .run = run_scheduler};

static enum status run_node(const struct arguments *arguments, struct error *err)
{
    struct agent_settings settings = {.name = "local", .host = "127.0.0.1"};
    enum status status = contact_import(&settings.contact, err);
    if (status == STATUS_OK)
        status = read_count(arguments->operands[0], &settings.cpus, err);
    if (status == STATUS_OK && strcmp(arguments->operands[1], "gpus") == 0)
        status = gpus_discover(&settings.gpus, err);
    return status == STATUS_OK ? agent_serve(&settings, err) : status;
}

const struct command command_node = {
    .name = "_node", .usage = "CPUS gpus|no-gpus", .details = DETAILS, .operand_count = 2, .run = run_node};

static enum status run_actor(const struct arguments *arguments, struct error *err)
{
    struct actor_settings settings = {.class = &executor_class};
    int64_t numbers[3] = {0};
    enum status status = contact_import(&settings.contact, err);
    for (int i = 0; status == STATUS_OK && i < 3; i++)
        status = read_count(arguments->operands[1 + i], &numbers[i], err);
    if (status == STATUS_OK && strcmp(arguments->operands[0], settings.class->name) != 0)
        status = error_set(err, STATUS_INVALID, "no class of actor is named %s", arguments->operands[0]);
    if (status != STATUS_OK)
        return status;

    settings.job = (uint32_t)numbers[0];
    settings.worker = (uint32_t)numbers[1];
    settings.heartbeat_ms = numbers[2];
    setvbuf(stdout, NULL, _IOLBF, 0); /* what a plugin prints appears as it goes, and survives a kill */
    return actor_serve(&settings, err);
}

const struct command command_actor = {.name = "_actor",
                                      .usage = "CLASS JOB WORKER HEARTBEAT_MS",
                                      .details = DETAILS,
                                      .operand_count = 4,
                                      .run = run_actor};
