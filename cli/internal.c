/* The processes that `troupe run` is made of. These commands are not public: troupe starts them. */
#include "base/process.h"
#include "base/signals.h"

#include "cli/command.h"
#include "scheduler/scheduler.h"
#include "worker/node/agent.h"

#include <stdio.h>
#include <string.h>

static enum status run_scheduler(const struct arguments *arguments, struct error *err)
{
    struct contact contact;
    signals_defer_to_parent();
    enum status status = contact_import(&contact, err);
    return status == STATUS_OK
               ? scheduler_serve_privately(&contact, arguments->operands[0], PROCESS_EXTRA_FD, err)
               : status;
}

const struct command command_private_scheduler = {.name = "_scheduler",
                                                  .usage = "RESULTS",
                                                  .details = INTERNAL_DETAILS,
                                                  .operand_count = 1,
                                                  .run = run_scheduler};

static enum status run_node(const struct arguments *arguments, struct error *err)
{
    struct agent_settings settings = {.name = "local", .host = "127.0.0.1", .is_private = true};
    signals_defer_to_parent();
    enum status status = contact_import(&settings.contact, err);
    if (status == STATUS_OK)
        status = argument_integer("CPUS", arguments->operands[0], 0, INT32_MAX, &settings.cpus, err);
    if (status == STATUS_OK && strcmp(arguments->operands[1], "gpus") == 0)
        status = gpus_discover(&settings.gpus, err);
    return status == STATUS_OK ? agent_serve(&settings, err) : status;
}

const struct command command_private_node = {.name = "_node",
                                             .usage = "CPUS gpus|no-gpus",
                                             .details = INTERNAL_DETAILS,
                                             .operand_count = 2,
                                             .run = run_node};
