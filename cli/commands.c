/* Every command, in the order of the help. */
#include "cli/command.h"
#include "cli/manual.h"

static enum status print_manual(const struct arguments *arguments, struct error *err)
{
    (void)arguments, (void)err;
    manual_print(commands);
    return STATUS_OK;
}

static enum status print_completion(const struct arguments *arguments, struct error *err)
{
    (void)arguments, (void)err;
    manual_print_completion(commands);
    return STATUS_OK;
}

static const struct command command_manual = {
    .name = "_manual", .usage = "", .details = "Prints the man page.", .run = print_manual};

static const struct command command_completion = {
    .name = "_completion", .usage = "", .details = "Prints bash's completion.", .run = print_completion};

/* clang-format off */
const struct command *const commands[] = {
    &command_run, &command_check, &command_evaluate, &command_predict, &command_keys, &command_doctor,
    &command_plugin, &command_tune,

    &command_scheduler, &command_node, &command_submit, &command_rerun, &command_jobs, &command_nodes,
    &command_actors, &command_status, &command_events, &command_logs, &command_wait, &command_cancel,
    &command_scale, &command_fetch, &command_remove, &command_dashboard_link,

    &command_drain, &command_clear, &command_remove_node, &command_token, &command_owners, &command_owner,

    &command_private_scheduler, &command_private_node, &command_actor, &command_host, &command_checkpoint,
    &command_dashboard, &command_manual, &command_completion, &command_install, &command_backtrace,
    &command_own_cluster, NULL,
};
/* clang-format on */
