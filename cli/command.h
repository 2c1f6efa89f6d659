/* The commands of `troupe`, and their command lines. */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>

enum flag { FLAG_OUT = 1, FLAG_SET = 2, FLAG_MARKDOWN = 4 };

struct arguments {
    char **operands;
    const char *out;
    const char **settings;
    size_t setting_count;
    bool markdown, help;
};

struct command {
    const char *name;
    const char *usage;   /* what follows the name */
    const char *summary; /* NULL for those that only troupe itself starts */
    const char *details;
    unsigned flags;
    int operand_count;

    /* An empty message is not printed: the command has said all there is. */
    enum status (*run)(const struct arguments *arguments, struct error *err);
};

extern const struct command command_run, command_check, command_keys, command_doctor;
extern const struct command command_scheduler, command_node, command_actor;

/* `argv` begins with the command's name. The caller frees `out->settings`, even after a failure. */
enum status arguments_parse(const struct command *command, int argc, char **argv, struct arguments *out,
                            struct error *err);

void command_print_help(const struct command *command);
