#include "cli/command.h"

#include "base/memory.h"
#include "base/spelling.h"

#include <getopt.h>
#include <stdio.h>
#include <string.h>

enum { OPTION_HELP = 'h', OPTION_RESUME = 'r', OPTION_COPIES = 'n' };

static const struct {
    enum flag flag;
    const char *name, *value, *help;
} flags[] = {
    {FLAG_OUT, "out", "DIR", "the results folder; by default runs/NAME-N, with the first free N"},
    {FLAG_SET, "set", "KEY=VALUE",
     "replaces a dotted key of the job file with a YAML value; may be repeated"},
    {FLAG_MARKDOWN, "markdown", NULL, "prints a Markdown table"},
};

void command_print_help(const struct command *command)
{
    printf("usage: troupe %s %s\n\n%s\n\noptions:\n", command->name, command->usage, command->details);
    for (size_t i = 0; i < COUNT_OF(flags); i++)
        if (command->flags & flags[i].flag)
            printf("  --%s %-*s %s\n", flags[i].name, 14 - (int)strlen(flags[i].name),
                   flags[i].value ? flags[i].value : "", flags[i].help);
    printf("  -h, --help        prints this\n");
}

static enum status refuse_option(const struct command *command, const char *typed, struct error *err)
{
    struct spelling spelling = {.typed = typed};
    for (size_t i = 0; i < COUNT_OF(flags); i++) {
        struct phrase name;
        snprintf(name.string, sizeof name.string, "--%s", flags[i].name);
        if (command->flags & flags[i].flag)
            spelling_offer(&spelling, name.string);
    }
    spelling_offer(&spelling, "--help");

    error_format(err, "%s has no option %s", command->name, phrase_quoted(typed).string);
    spelling_advise(&spelling, "options", err);
    return STATUS_INVALID;
}

static enum status take_option(const struct command *command, int option, const char *typed,
                               struct arguments *out, struct error *err)
{
    if (option == OPTION_HELP)
        out->help = true;
    else if (option == FLAG_SET)
        *APPEND(out->settings, out->setting_count) = optarg;
    else if (option == FLAG_MARKDOWN)
        out->markdown = true;
    else if (option == FLAG_OUT && *optarg)
        out->out = optarg;
    else if (option == FLAG_OUT || option == ':')
        return error_set(err, STATUS_INVALID, "%s needs a value", option == FLAG_OUT ? "--out" : typed);
    else if (command == &command_run && (option == OPTION_RESUME || option == OPTION_COPIES))
        return error_set(err, STATUS_INVALID, "%s is not available in this release",
                         option == OPTION_RESUME ? "--resume: checkpointing"
                                                 : "-n: running a command as a job");
    else
        return refuse_option(command, typed, err);
    return STATUS_OK;
}

enum status arguments_parse(const struct command *command, int argc, char **argv, struct arguments *out,
                            struct error *err)
{
    struct option options[COUNT_OF(flags) + 3] = {{"help", no_argument, NULL, OPTION_HELP},
                                                  {"resume", optional_argument, NULL, OPTION_RESUME}};
    for (size_t i = 0, count = 2; i < COUNT_OF(flags); i++)
        if (command->flags & flags[i].flag)
            options[count++] = (struct option){
                flags[i].name, flags[i].value ? required_argument : no_argument, NULL, (int)flags[i].flag};

    *out = (struct arguments){0};
    for (int option; (option = getopt_long(argc, argv, ":hn", options, NULL)) != -1;) {
        char letter[] = {'-', (char)(option == OPTION_COPIES ? option : optopt), '\0'};
        bool is_short = option == OPTION_COPIES || (option == '?' && optopt > ' ');
        enum status status = take_option(command, option, is_short ? letter : argv[optind - 1], out, err);
        if (status != STATUS_OK)
            return status;
    }

    out->operands = argv + optind;
    if (out->help || argc - optind == command->operand_count)
        return STATUS_OK;
    if (argc - optind > command->operand_count)
        return error_set(err, STATUS_INVALID, "unexpected %s; usage: troupe %s %s",
                         phrase_quoted(argv[optind + command->operand_count]).string, command->name,
                         command->usage);
    return error_set(err, STATUS_INVALID, "usage: troupe %s %s", command->name, command->usage);
}
