/* `troupe _install`, with which a node starts a command that has requirements. */
#include "cli/command.h"
#include "worker/node/installer.h"

static enum status install(const struct arguments *arguments, struct error *err)
{
    char *const *operands = arguments->operands;
    if (!operands[1] || !operands[2])
        return error_set(err, STATUS_INVALID, "usage: troupe _install %s", command_install.usage);

    installer_exec(operands[0], operands[1], operands + 2);
    return STATUS_FAILED;
}

const struct command command_install = {.name = "_install",
                                        .usage = "CACHE_HOME FILE COMMAND...",
                                        .details = INTERNAL_DETAILS,
                                        .takes_more_operands = true,
                                        .run = install};
