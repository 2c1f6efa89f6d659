#include "rpc/client/attach.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/memory.h"
#include "rpc/client/client.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TICKET_VERSION = 1, SCHEDULER_TIMEOUT_MS = 600000, RETRY_MS = 200 };

/* Stands for a newline in the certificate, which has no such character. */
enum { LINE_BREAK = ',' };

static void replace(char *string, char from, char to)
{
    while ((string = strchr(string, from)))
        *string = to;
}

char *ticket_write(const struct attachment *attachment)
{
    const struct contact *contact = &attachment->contact;
    char *ticket = string_format("%d %u %u %d %" PRId64 " %s %s %s", TICKET_VERSION, attachment->job,
                                 attachment->worker, attachment->gpu, attachment->heartbeat_ms,
                                 contact->address, contact->token, contact->certificate);
    replace(ticket, '\n', LINE_BREAK);
    return ticket;
}

enum status ticket_read(const char *ticket, struct attachment *out, struct error *err)
{
    int64_t numbers[5];
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        numbers[i] = strtoll(ticket, (char **)&ticket, 10);
    *out = (struct attachment){.job = (uint32_t)numbers[1],
                               .worker = (uint32_t)numbers[2],
                               .gpu = (int)numbers[3],
                               .heartbeat_ms = numbers[4]};

    struct contact *contact = &out->contact;
    if (numbers[0] != TICKET_VERSION ||
        sscanf(ticket, "%287s %64s %1023[^\n]", contact->address, contact->token, contact->certificate) < 2)
        return error_set(err, STATUS_INVALID,
                         ATTACH_VARIABLE
                         " was not set by this release of troupe; the command that starts the "
                         "job and the package that the program imports must be of one release");
    replace(contact->certificate, LINE_BREAK, '\n');
    return STATUS_OK;
}

static enum status ask_until_answered(struct client *client, const AttachRequest *request,
                                      struct attachment *out, struct error *err)
{
    for (int64_t deadline = clock_milliseconds() + SCHEDULER_TIMEOUT_MS;;) {
        struct replies replies;
        enum status status = client_ask(client, "Attach", request, 1, &replies, err);
        if (status == STATUS_OK)
            out->heartbeat_ms = ((const AttachReply *)replies.items[0])->heartbeat_ms;
        replies_free(&replies);

        int64_t now = clock_milliseconds();
        if (status != STATUS_BROKEN || contact_is_private(&client->contact) || *request->failure ||
            now >= deadline)
            return status;
        loop_await_flag(client->loop, &client->is_abandoned, now + RETRY_MS);
    }
}

static enum status ask(const char *ticket, AttachRequest request, struct attachment *out, struct error *err)
{
    struct client client = {0};
    enum status status = ticket_read(ticket, out, err);
    if (status == STATUS_OK)
        status = loop_create(&client.loop, err);
    if (status != STATUS_OK)
        return status;

    ActorId actor = ACTOR_ID__INIT;
    actor.job = out->job;
    actor.worker = out->worker;
    request.actor = &actor;
    client.contact = out->contact;
    status = ask_until_answered(&client, &request, out, err);
    client_close(&client);
    return status;
}

enum status client_attach(const char *ticket, const char *keys, const struct strings *accepted,
                          struct attachment *out, struct error *err)
{
    AttachRequest request = ATTACH_REQUEST__INIT;
    request.identity = random_identity();
    request.keys = (char *)keys;
    request.accepted = accepted->items;
    request.n_accepted = accepted->count;
    request.folder = path_absolute(".");
    enum status status = ask(ticket, request, out, err);
    free(request.folder);
    return status;
}

void client_report_failure(const char *ticket, const char *failure)
{
    AttachRequest request = ATTACH_REQUEST__INIT;
    request.failure = (char *)failure;
    ask(ticket, request, &(struct attachment){0}, &(struct error){0});
}
