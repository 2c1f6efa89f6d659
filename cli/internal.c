/* The processes that `troupe run` is made of. These commands are not public: troupe starts them. */
#include "base/process.h"
#include "base/signals.h"

#include "cli/command.h"
#include "cli/local.h"
#include "scheduler/scheduler.h"

#include <stdio.h>
#include <string.h>

static enum status run_scheduler(const struct arguments *arguments, struct error *err)
{
    struct private_settings settings = {.results = arguments->operands[0],
                                        .ready_fd = PROCESS_EXTRA_FD,
                                        .host = arguments->values[FLAG_ADVERTISE],
                                        .cluster_file = arguments->values[FLAG_CLUSTER]};
    signals_defer_to_parent();
    enum status status = contact_import(&settings.contact, err);
    return status == STATUS_OK ? scheduler_serve_privately(&settings, err) : status;
}

const struct command command_private_scheduler = {.name = "_scheduler",
                                                  .usage = "[--advertise ADDR --cluster FILE] RESULTS",
                                                  .details = INTERNAL_DETAILS,
                                                  .flags = TAKES(ADVERTISE) | TAKES(CLUSTER),
                                                  .operand_count = 1,
                                                  .run = run_scheduler};

static enum status run_node(const struct arguments *arguments, struct error *err)
{
    struct contact contact;
    struct local_node node = {arguments->operands[0],
                              .has_gpus = strcmp(arguments->operands[2], "gpus") == 0};
    signals_defer_to_parent();
    enum status status = contact_import(&contact, err);
    if (status == STATUS_OK)
        status = argument_integer("CPUS", arguments->operands[1], 0, INT32_MAX, &node.cpus, err);
    return status == STATUS_OK ? local_serve_node(&contact, node, err) : status;
}

const struct command command_private_node = {.name = "_node",
                                             .usage = "NAME CPUS gpus|no-gpus",
                                             .details = INTERNAL_DETAILS,
                                             .operand_count = 3,
                                             .run = run_node};
