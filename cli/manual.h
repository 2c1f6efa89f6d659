/* The man page and bash's completion, which the build writes from the tables of commands, flags and keys. */
#pragma once

#include "cli/command.h"

/* Both print to stdout. `all` is every command, NULL last. */
void manual_print(const struct command *const *all);
void manual_print_completion(const struct command *const *all);
