#include "cli/command.h"

#include "base/memory.h"
#include "base/scalar.h"
#include "base/spelling.h"

#include <getopt.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { FIRST_LONG_OPTION = 256 };

const struct flag_rule flags[FLAG_COUNT] = {
    [FLAG_COPIES] = {"-n", "N", "runs the COMMAND after -- on N workers; MIN:MAX makes it elastic"},
    [FLAG_SPACE] = {"--space", "KEY=SPACE",
                    "uniform(A,B), loguniform(A,B), randint(A,B) or choice(A,B,...); may be repeated"},
    [FLAG_METRIC] = {"--metric", "NAME", "a metric, or a field of the events; by default val_loss"},
    [FLAG_MODE] = {"--mode", "min|max", "whether it should be low, as by default, or high"},
    [FLAG_TRIALS] = {"--trials", "N", "that the study should have in the end; by default 20"},
    [FLAG_PARALLEL] = {"--parallel", "N", "trials at a time; by default 1"},
    [FLAG_OUT] = {"--out", "PATH",
                  "where the results go; `run` takes runs/NAME-N by default, with the first free N"},
    [FLAG_TOKEN_FILE] = {"--out", "FILE", "the cluster file to write for that owner; by default NAME.yaml"},
    [FLAG_JOB_NAME] = {"--name", "NAME", "names the job; by default it has its file's name, or its script's"},
    [FLAG_SET] = {"--set", "KEY=VALUE",
                  "replaces a dotted key of the job file with a YAML value; may be repeated"},
    [FLAG_REQUIREMENTS] = {"--requirements", "FILE", "Python packages to install for the command; also -r"},
    [FLAG_ENV] = {"--env", "NAME", "passes that variable on to the workers, or NAME=VALUE; may be repeated"},
    [FLAG_SECRET] = {"--secret", "NAME",
                     "passes that variable on, and masks its value in logs; may be repeated"},
    [FLAG_RESUME] = {"--resume", "FROM",
                     "goes on from a checkpoint, a run's newest whole one, or on a cluster an earlier job"},
    [FLAG_AFTER] = {"--after", "JOB",
                    "starts once that job has succeeded, and fails if it does not; may be repeated"},
    [FLAG_ARRAY] = {"--array", "LIST",
                    "a job for each TROUPE_ARRAY_INDEX, as in 0-9, 1,5,7 or 0-90:10; 0-9%2 runs 2 at once"},
    [FLAG_WEIGHTS] =
        {"--weights", "FILE",
         "a safetensors file, or a run's or a model's folder; by default the job's model.weights"},
    [FLAG_INPUT] = {"--input", "FILE", "a table, or an NPY, NPZ or IDX file, of inputs; by default data.val"},
    [FLAG_PROMPT] = {"--prompt", "TEXT", "to continue, with a model whose tokens are bytes"},
    [FLAG_TOKENS] = {"--tokens", "LIST", "to continue, as in 464,3290"},
    [FLAG_LENGTH] = {"--length", "N", "tokens to add; by default 200"},
    [FLAG_TEMPERATURE] = {"--temperature", "T",
                          "by default 0, which takes the likeliest; trainer.seed seeds the draws"},
    [FLAG_TRACE] = {"--trace", "FILE",
                    "writes every worker's phases there, for Perfetto; `submit` then waits"},
    [FLAG_DASHBOARD] = {"--dashboard", "HOST:PORT",
                        "serves a read-only page and /metrics there, and prints its link"},
    [FLAG_WAIT] = {"--wait", NULL, "shows the job's progress, and exits as it ends"},
    [FLAG_FOLLOW] = {"--follow", NULL, "goes on until the job ends"},
    [FLAG_RANK] = {"--rank", "N", "only that worker's, with no prefix"},
    [FLAG_TAIL] = {"--tail", "N", "only the last N lines"},
    [FLAG_TIMESTAMPS] = {"--timestamps", NULL,
                         "puts the local time at which each line was written before it"},
    [FLAG_CODE] = {"--code", NULL,
                   "copies the code and files that it was submitted with, in place of its results"},
    [FLAG_STATE_FILTER] = {"--state", "LIST",
                           "only those that are queued, running, succeeded, failed or cancelled"},
    [FLAG_NAME_FILTER] = {"--name", "GLOB", "only those with such a name, as in 'train*'"},
    [FLAG_SINCE] = {"--since", "WHEN",
                    "none that had ended by then: as in 2h, 7d, today or '2027-01-31 09:00'"},
    [FLAG_OWNER] = {"--owner", "NAME", "only that owner's"},
    [FLAG_LIMIT] = {"--limit", "N",
                    "of those that have ended, the newest N, or all; 100 unless there is --json"},
    [FLAG_ADMIN] = {"--admin", NULL, "gives the token an administrator's rights"},
    [FLAG_FORCE] = {"--force", NULL, "kills them at once, with no checkpoint"},
    [FLAG_JSON] = {"--json", NULL, "prints JSON"},
    [FLAG_MARKDOWN] = {"--markdown", NULL, "prints a Markdown table"},
    [FLAG_UNDO] = {"--undo", NULL, "lets the node take work again"},
    [FLAG_LIST] = {"--list", NULL, "lists the GPUs without training on them"},
    [FLAG_STATE] = {"--state", "DIR", "the folder for the queue, uploads, results and cluster.yaml"},
    [FLAG_LISTEN] = {"--listen", "HOST:PORT",
                     "by default 127.0.0.1:0; port 0 picks a free one, and keeps it"},
    [FLAG_NAME] = {"--name", "NAME", "by default the host's name"},
    [FLAG_CPUS] = {"--cpus", "N", "to offer; by default all cores"},
    [FLAG_GPUS] = {"--gpus", "LIST", "to offer, as in CUDA_VISIBLE_DEVICES; by default all that are visible"},
    [FLAG_MEMORY] = {"--memory", "SIZE", "to offer, as in 200G; by default all RAM"},
    [FLAG_LABEL] = {"--label", "K=V", "for a job's `labels` to ask for; may be repeated"},
    [FLAG_ADVERTISE] = {"--advertise", "ADDR", "the address at which other machines reach this one"},
    [FLAG_WORK] = {"--work", "DIR",
                   "for jobs' folders and the cache of uploads; by default one in TMPDIR or /var/tmp"},
    [FLAG_FIRST_UID] = {"--first-uid", "N",
                        "the first user id for owners who have no unix_user; by default 60600"},
    [FLAG_NO_ISOLATION] = {"--no-isolation", NULL, "as root, runs every owner's jobs as root too"},
    [FLAG_CLUSTER] = {"--cluster", "FILE",
                      "the scheduler's cluster.yaml; by default the one in TROUPE_CLUSTER"},
};

bool command_takes(const struct command *command, int flag)
{
    return command->flags >> flag & 1;
}

void command_print_help(const struct command *command)
{
    printf("usage: troupe %s %s\n\n%s\n\noptions:\n", command->name, command->usage, command->details);
    for (int i = 0; i < FLAG_COUNT; i++)
        if (command_takes(command, i))
            printf("  %s %-*s %s\n", flags[i].name, 18 - (int)strlen(flags[i].name),
                   flags[i].value ? flags[i].value : "", flags[i].help);
    printf("  -h, --help          prints this\n");
}

static enum status refuse_option(const struct command *command, const char *typed, struct error *err)
{
    struct spelling spelling = {.typed = typed};
    for (int i = 0; i < FLAG_COUNT; i++)
        if (command_takes(command, i))
            spelling_offer(&spelling, flags[i].name);
    spelling_offer(&spelling, "--help");

    error_format(err, "%s has no option %s", command->name, format_quoted(typed).string);
    spelling_advise(&spelling, "options", err);
    return STATUS_INVALID;
}

static enum status take_option(const struct command *command, int option, const char *typed,
                               struct arguments *out, struct error *err)
{
    int flag = option == 'n' ? FLAG_COPIES : option == 'r' ? FLAG_REQUIREMENTS : option - FIRST_LONG_OPTION;
    out->help |= option == 'h';
    if (option == 'h')
        return STATUS_OK;
    if (option == '?')
        return refuse_option(
            command, optopt > ' ' && optopt < FIRST_LONG_OPTION ? (char[]){'-', (char)optopt, '\0'} : typed,
            err);
    if (option == ':' || (optarg && !*optarg && flag != FLAG_GPUS && flag != FLAG_SET))
        return error_set(err, STATUS_INVALID, "%s needs a value", option == ':' ? typed : flags[flag].name);

    out->values[flag] = optarg ? optarg : "";
    strings_add(&out->lists[flag], string_copy(out->values[flag]));
    return STATUS_OK;
}

enum status arguments_parse(const struct command *command, int argc, char **argv, struct arguments *out,
                            struct error *err)
{
    struct option options[FLAG_COUNT + 2] = {{"help", no_argument, NULL, 'h'}};
    for (int i = FLAG_COPIES + 1, count = 1; i < FLAG_COUNT; i++)
        if (command_takes(command, i))
            options[count++] =
                (struct option){flags[i].name + 2, flags[i].value ? required_argument : no_argument, NULL,
                                FIRST_LONG_OPTION + i};

    *out = (struct arguments){0};
    char letters[8];
    snprintf(letters, sizeof letters, ":h%s%s", command_takes(command, FLAG_COPIES) ? "n:" : "",
             command_takes(command, FLAG_REQUIREMENTS) ? "r:" : "");
    for (int option; (option = getopt_long(argc, argv, letters, options, NULL)) != -1;) {
        enum status status = take_option(command, option, argv[optind - 1], out, err);
        if (status != STATUS_OK)
            return status;
    }

    int count = argc - optind;
    out->operands = argv + optind;
    if (out->help ||
        (out->values[FLAG_COPIES] || command->takes_more_operands ? count > 0
                                                                  : count == command->operand_count))
        return STATUS_OK;
    if (count > command->operand_count)
        return error_set(err, STATUS_INVALID, "unexpected %s; usage: troupe %s %s",
                         format_quoted(out->operands[command->operand_count]).string, command->name,
                         command->usage);
    return error_set(err, STATUS_INVALID, "usage: troupe %s %s", command->name, command->usage);
}

void arguments_free(struct arguments *arguments)
{
    for (int i = 0; i < FLAG_COUNT; i++)
        strings_free(&arguments->lists[i]);
}

enum status argument_integer(const char *what, const char *text, int64_t least, int64_t most, int64_t *out,
                             struct error *err)
{
    return !text || scalar_integer(text, least, most, out, err) ? STATUS_OK
                                                                : error_wrap(err, STATUS_INVALID, "%s", what);
}

static const char *_Atomic interrupt_message;

static void exit_at_once(int caught)
{
    (void)caught;
    const char *message = interrupt_message;
    bool has_room = poll(&(struct pollfd){STDERR_FILENO, POLLOUT, 0}, 1, 0) == 1;
    _exit(has_room && write(STDERR_FILENO, message, strlen(message)) < 0 ? 1 : 130);
}

void exit_on_interrupt_saying(const char *message)
{
    interrupt_message = message;
    signal(SIGINT, exit_at_once);
    signal(SIGTERM, exit_at_once);
}

void exit_on_interrupt(void)
{
    exit_on_interrupt_saying("troupe: interrupted\n");
}
