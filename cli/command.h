/* The commands of `troupe`, and their command lines. */
#pragma once

#include "base/error.h"
#include "base/string_list.h"

#include <stdint.h>

enum flag {
    FLAG_COPIES,
    FLAG_SPACE,
    FLAG_METRIC,
    FLAG_MODE,
    FLAG_TRIALS,
    FLAG_PARALLEL,
    FLAG_OUT,
    FLAG_TOKEN_FILE,
    FLAG_JOB_NAME,
    FLAG_SET,
    FLAG_REQUIREMENTS,
    FLAG_ENV,
    FLAG_SECRET,
    FLAG_RESUME,
    FLAG_AFTER,
    FLAG_ARRAY,
    FLAG_WEIGHTS,
    FLAG_INPUT,
    FLAG_PROMPT,
    FLAG_TOKENS,
    FLAG_LENGTH,
    FLAG_TEMPERATURE,
    FLAG_TRACE,
    FLAG_DASHBOARD,
    FLAG_WAIT,
    FLAG_FOLLOW,
    FLAG_RANK,
    FLAG_TAIL,
    FLAG_TIMESTAMPS,
    FLAG_CODE,
    FLAG_STATE_FILTER,
    FLAG_NAME_FILTER,
    FLAG_SINCE,
    FLAG_OWNER,
    FLAG_LIMIT,
    FLAG_ADMIN,
    FLAG_FORCE,
    FLAG_JSON,
    FLAG_MARKDOWN,
    FLAG_UNDO,
    FLAG_LIST,
    FLAG_STATE,
    FLAG_LISTEN,
    FLAG_NAME,
    FLAG_CPUS,
    FLAG_GPUS,
    FLAG_MEMORY,
    FLAG_LABEL,
    FLAG_ADVERTISE,
    FLAG_WORK,
    FLAG_FIRST_UID,
    FLAG_NO_ISOLATION,
    FLAG_CLUSTER,
    FLAG_COUNT,
};

/* Two flags may have one name, if no command takes both. */
struct flag_rule {
    const char *name, *value, *help; /* `value` is NULL if it takes none */
};

extern const struct flag_rule flags[FLAG_COUNT];

#define TAKES(flag) (UINT64_C(1) << FLAG_##flag)
_Static_assert(FLAG_COUNT <= 64, "a command has a bit for each");

struct arguments {
    char **operands; /* NULL last; with -n, the command */
    const char *
        values[FLAG_COUNT]; /* the last given of each; NULL if none was, and "" for one that takes no value */
    struct strings lists[FLAG_COUNT]; /* all that were given */
    bool help;
};

/* Which job a name stands for, when several have it. */
enum job_naming {
    NAMES_NO_JOB,
    NAMES_NEWEST,
    NAMES_LIVE, /* the one that has not ended */
    NAMES_ONLY, /* none: it must be the only one */
};

struct remote;

struct command {
    const char *name;
    const char *usage;   /* what follows the name */
    const char *summary; /* NULL for those that only troupe itself starts */
    const char *details;
    uint64_t flags;
    int operand_count;
    bool takes_more_operands;

    /* An empty error message is not printed: the command has already explained. */
    enum status (*run)(const struct arguments *arguments, struct error *err);

    /* In place of `run`, for a command that talks to a cluster. */
    enum status (*act)(struct remote *remote, struct error *err);
    enum job_naming names_jobs; /* in its first operand, or if it takes more, in each */
};

extern const struct command command_run, command_check, command_keys, command_doctor, command_plugin;
extern const struct command command_evaluate, command_predict, command_tune;
extern const struct command command_scheduler, command_node, command_submit, command_jobs, command_nodes,
    command_actors;
extern const struct command command_status, command_events, command_logs, command_wait, command_fetch;
extern const struct command command_rerun, command_remove_node, command_token, command_owners, command_owner,
    command_dashboard_link;
extern const struct command command_cancel, command_remove, command_scale, command_drain, command_clear;
#define INTERNAL_DETAILS "A process that troupe itself starts."
extern const struct command command_private_scheduler, command_private_node, command_actor,
    command_checkpoint, command_dashboard;
extern const struct command command_host, command_own_cluster, command_install, command_backtrace;

/* commands.c. NULL last. */
extern const struct command *const commands[];

/* `argv` begins with the command's name. The caller calls arguments_free, even after a failure. */
enum status arguments_parse(const struct command *command, int argc, char **argv, struct arguments *out,
                            struct error *err);
void arguments_free(struct arguments *arguments);

/* `what` names it in the error. Leaves *out alone if `text` is NULL. */
enum status argument_integer(const char *what, const char *text, int64_t least, int64_t most, int64_t *out,
                             struct error *err);

bool command_takes(const struct command *command, int flag);
void command_print_help(const struct command *command);

/* Makes SIGINT and SIGTERM end the process at once, with status 130. */
void exit_on_interrupt(void);
void exit_on_interrupt_saying(const char *message); /* keeps the pointer */
