/* Every command, in the order of the help. */
#include "cli/command.h"

const struct command *const commands[] = {
    &command_run,          &command_check,
    &command_evaluate,     &command_predict,
    &command_keys,         &command_doctor,
    &command_plugin,       &command_scheduler,
    &command_node,         &command_submit,
    &command_jobs,         &command_nodes,
    &command_actors,       &command_status,
    &command_events,       &command_logs,
    &command_wait,         &command_cancel,
    &command_scale,        &command_drain,
    &command_fetch,        &command_private_scheduler,
    &command_private_node, &command_actor,
    &command_dashboard,    &command_manual,
    &command_completion,   NULL,
};
