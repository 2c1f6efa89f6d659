/* The `troupe` command. */
#include "base/spelling.h"
#include "base/version.h"
#include "cli/entry.h"
#include "cli/remote.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void print_overview(FILE *stream)
{
    fputs(
        "troupe trains models on groups of worker processes.\n\nusage: troupe COMMAND [OPTIONS]\n\ncommands:\n",
        stream);
    for (size_t i = 0; commands[i]; i++)
        if (commands[i]->summary)
            fprintf(stream, "  %-11s %s\n", commands[i]->name, commands[i]->summary);
    fputs("\n`troupe COMMAND --help` says more, and `troupe --version` names the release.\n"
          "Exit status: 0 done, 1 the job or request failed, 2 bad usage or input, 130 interrupted.\n",
          stream);
}

static enum status find_command(const char *name, const struct command **out, struct error *err)
{
    for (size_t i = 0; commands[i]; i++) {
        *out = commands[i];
        if (strcmp(name, commands[i]->name) == 0)
            return STATUS_OK;
    }

    struct spelling spelling = {.typed = name};
    for (size_t i = 0; commands[i]; i++)
        if (commands[i]->summary)
            spelling_offer(&spelling, commands[i]->name);
    error_format(err, "this release has no command %s", format_quoted(name).string);
    spelling_advise(&spelling, "commands", err);
    return STATUS_INVALID;
}

static enum status dispatch(int argc, char **argv, struct error *err)
{
    bool wants_help =
        strcmp(argv[0], "help") == 0 || strcmp(argv[0], "--help") == 0 || strcmp(argv[0], "-h") == 0;
    if (wants_help && (argc == 1 || argv[1][0] == '-')) {
        print_overview(stdout);
        return STATUS_OK;
    }
    if (strcmp(argv[0], "--version") == 0) {
        puts("troupe " TROUPE_VERSION);
        return STATUS_OK;
    }

    const struct command *command;
    struct arguments arguments = {.help = true};
    enum status status = find_command(argv[wants_help], &command, err);
    if (status == STATUS_OK && !wants_help)
        status = arguments_parse(command, argc, argv, &arguments, err);

    if (status == STATUS_OK && arguments.help)
        command_print_help(command);
    else if (status == STATUS_OK)
        status = command->run ? command->run(&arguments, err) : remote_run(command, &arguments, err);
    arguments_free(&arguments);
    return status;
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        print_overview(stderr);
        return 2;
    }
    process_enter();
    struct error err = {""};
    return process_leave(dispatch(argc - 1, argv + 1, &err), &err);
}
