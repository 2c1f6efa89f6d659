/* The processes that `troupe run` is made of, and a node's actors. These commands are no interface: troupe
 * starts them. */
#include "base/process.h"

#include "base/whereabouts.h"
#include "cli/command.h"
#include "scheduler/scheduler.h"
#include "worker/actor/actor.h"
#include "worker/node/agent.h"
#include "worker/train/executor.h"

#include <stdio.h>
#include <string.h>

#define DETAILS "A process that troupe itself starts."

static enum status run_scheduler(const struct arguments *arguments, struct error *err)
{
    struct contact contact;
    enum status status = contact_import(&contact, err);
    return status == STATUS_OK
               ? scheduler_serve_privately(&contact, arguments->operands[0], PROCESS_EXTRA_FD, err)
               : status;
}

const struct command command_private_scheduler = {
    .name = "_scheduler", .usage = "RESULTS", .details = DETAILS, .operand_count = 1, .run = run_scheduler};

static enum status run_node(const struct arguments *arguments, struct error *err)
{
    struct agent_settings settings = {.name = "local", .host = "127.0.0.1"};
    enum status status = contact_import(&settings.contact, err);
    if (status == STATUS_OK)
        status = argument_integer("CPUS", arguments->operands[0], 0, INT32_MAX, &settings.cpus, err);
    if (status == STATUS_OK && strcmp(arguments->operands[1], "gpus") == 0)
        status = gpus_discover(&settings.gpus, err);
    return status == STATUS_OK ? agent_serve(&settings, err) : status;
}

const struct command command_private_node = {
    .name = "_node", .usage = "CPUS gpus|no-gpus", .details = DETAILS, .operand_count = 2, .run = run_node};

static enum status run_actor(const struct arguments *arguments, struct error *err)
{
    struct actor_settings settings = {.class = executor_class};
    int64_t numbers[3] = {0};
    enum status status = contact_import(&settings.contact, err);
    if (status == STATUS_OK)
        status = whereabouts_adopt(PROCESS_EXTRA_FD, err);
    for (int i = 0; status == STATUS_OK && i < 3; i++)
        status = argument_integer("an operand", arguments->operands[i], 0, UINT32_MAX, &numbers[i], err);
    if (status != STATUS_OK)
        return status;

    settings.job = (uint32_t)numbers[0];
    settings.worker = (uint32_t)numbers[1];
    settings.heartbeat_ms = numbers[2];
    setvbuf(stdout, NULL, _IOLBF, 0); /* what a plugin prints appears as it goes, and survives a kill */
    return actor_serve(&settings, err);
}

const struct command command_actor = {.name = "_actor",
                                      .usage = "JOB WORKER HEARTBEAT_MS",
                                      .details = DETAILS,
                                      .operand_count = 3,
                                      .run = run_actor};
