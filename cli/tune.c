/* `troupe tune`. Optuna is a Python library, so the search runs in python/troupe/_tune/command.py. */
#include "base/file.h"
#include "base/memory.h"
#include "cli/command.h"

#include <stdlib.h>
#include <unistd.h>

/* Its first argument is where the package is, if this command was built in a checkout. */
static const char program[] =
    "import importlib.util, sys\n"
    "sys.path.append(sys.argv.pop(1))\n"
    "for name in ('troupe', 'optuna', 'cloudpickle'):\n"
    "    if not importlib.util.find_spec(name):\n"
    "        sys.exit(f'troupe: tune needs the Python package {name}, which {sys.executable} lacks; '\n"
    "                 'install it, or name another Python in TROUPE_PYTHON')\n"
    "from troupe._tune.command import main\n"
    "main()";

static enum status tune(const struct arguments *arguments, struct error *err)
{
    if (!arguments->values[FLAG_SPACE])
        return error_set(err, STATUS_INVALID, "usage: troupe tune %s", command_tune.usage);

    const char *python = getenv("TROUPE_PYTHON");
    char *own = path_of_program(), *folder = path_folder(own);
    struct strings words = {0};
    strings_add(&words, string_copy(python && *python ? python : "python3"));
    strings_add(&words, string_copy("-Pc"));
    strings_add(&words, string_copy(program));
    strings_add(&words, path_join(folder, "../../python"));
    for (int flag = 0; flag < FLAG_COUNT; flag++)
        for (size_t i = 0; i < arguments->lists[flag].count; i++)
            strings_add(&words, string_format("%s=%s", flags[flag].name, arguments->lists[flag].items[i]));
    strings_add(&words, string_copy("--"));
    strings_add(&words, string_copy(arguments->operands[0]));
    strings_add(&words, NULL);

    execvp(words.items[0], words.items);
    error_format_errno(err, "tune needs Python: start %s", words.items[0]);
    strings_free(&words);
    free(folder);
    free(own);
    return STATUS_FAILED;
}

const struct command command_tune = {
    .name = "tune",
    .usage = "JOB.yaml --space KEY=SPACE... [--metric NAME] [--mode min|max] [--trials N] [--parallel N]",
    .summary = "searches for the values of a job's keys that train best",
    .details =
        "Optuna proposes and prunes the trials, and each is a job. They run on the cluster, if one is named, and\n"
        "otherwise on this machine. The folder gets the study and each trial's results, and is runs/tune-N by\n"
        "default. The same command with that folder as --out continues the search. It ends with a table of the trials.",
    .flags = TAKES(SPACE) | TAKES(METRIC) | TAKES(MODE) | TAKES(TRIALS) | TAKES(PARALLEL) | TAKES(OUT) |
             TAKES(SET) | TAKES(CLUSTER),
    .operand_count = 1,
    .run = tune,
};
