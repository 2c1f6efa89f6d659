/* `troupe _backtrace`, which a process starts as it crashes. See base/backtrace.h. */
#include "base/memory.h"
#include "base/stack_trace.h"
#include "cli/command.h"

#include <stdlib.h>
#include <unistd.h>

enum { TIMEOUT_SECONDS = 5 }; /* the process waits for this one, and its peers for that */

static enum status print_backtrace(const struct arguments *arguments, struct error *err)
{
    alarm(TIMEOUT_SECONDS);
    setlinebuf(stderr);
    FILE *maps = fdopen((int)strtol(arguments->operands[0], NULL, 0), "r");
    if (!maps)
        return error_set_errno(err, STATUS_INVALID, "read the process's mappings");

    uintptr_t *addresses = NULL;
    size_t count = 0;
    for (char **operand = arguments->operands + 1; *operand; operand++)
        *APPEND(addresses, count) = strtoull(*operand, NULL, 0);
    stack_trace_print_addresses(maps, addresses, count);
    free(addresses);
    fclose(maps);
    return STATUS_OK;
}

const struct command command_backtrace = {.name = "_backtrace",
                                          .usage = "MAPS_DESCRIPTOR ADDRESS...",
                                          .details = INTERNAL_DETAILS,
                                          .operand_count = 1,
                                          .takes_more_operands = true,
                                          .run = print_backtrace};
