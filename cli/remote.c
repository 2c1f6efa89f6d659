#include "cli/remote.h"

enum status remote_run(const struct command *command, const struct arguments *arguments, struct error *err)
{
    exit_on_interrupt();
    int64_t id = 0;
    struct remote remote = {.arguments = arguments};
    enum status status = client_open(&remote.client, arguments->values[FLAG_CLUSTER], err);
    if (status == STATUS_OK && command->is_about_a_job &&
        argument_integer("", arguments->operands[0], 1, UINT32_MAX, &id, err) != STATUS_OK)
        status = error_set(err, STATUS_FAILED, "there is no job %s; `troupe jobs` lists their ids",
                           format_quoted(arguments->operands[0]).string);

    remote.job = (uint32_t)id;
    if (status == STATUS_OK)
        status = command->act(&remote, err);
    client_close(&remote.client);
    return status;
}
