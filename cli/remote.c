#include "cli/remote.h"

#include <stdio.h>
#include <stdlib.h>

static enum status find_operands(const struct command *command, struct remote *remote, struct error *err)
{
    char *const *operands = remote->arguments->operands;
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && operands[i] && (i == 0 || command->takes_more_operands); i++)
        status = jobs_find(&remote->client, operands[i], command->names_jobs, command->takes_more_operands,
                           &remote->jobs, err);
    remote->job = remote->jobs.count > 0 ? remote->jobs.items[0] : 0;
    return status;
}

enum status remote_run(const struct command *command, const struct arguments *arguments, struct error *err)
{
    exit_on_interrupt();
    struct remote remote = {.arguments = arguments};
    enum status status = client_open(&remote.client, arguments->values[FLAG_CLUSTER], err);
    if (status == STATUS_OK && command->names_jobs)
        status = find_operands(command, &remote, err);
    if (status == STATUS_OK)
        status = command->act(&remote, err);
    client_close(&remote.client);
    free(remote.jobs.items);
    return status;
}

enum status remote_for_each(struct remote *remote, enum status (*act)(struct remote *, struct error *),
                            struct error *err)
{
    bool has_failed = false;
    for (size_t i = 0; i < remote->jobs.count; i++) {
        remote->job = remote->jobs.items[i];
        enum status status = act(remote, err);
        if (status == STATUS_BROKEN)
            return status;
        if (status != STATUS_OK)
            fprintf(stderr, "troupe: %s\n", err->message);
        has_failed |= status != STATUS_OK;
    }
    err->message[0] = '\0';
    return has_failed ? STATUS_FAILED : STATUS_OK;
}

enum status remote_request(struct remote *remote, const char *method, const void *message, struct error *err)
{
    struct replies replies;
    enum status status = client_ask(&remote->client, method, message, 1, &replies, err);
    const char *note = status == STATUS_OK ? ((Receipt *)replies.items[0])->note : "";
    if (*note && remote->job)
        fprintf(stderr, "job %u: %s\n", remote->job, note);
    else if (*note)
        fprintf(stderr, "%s\n", note);
    replies_free(&replies);
    return status;
}
