/* `troupe events`, `logs`, `wait` and `fetch`. */
#include "cli/remote.h"
#include "rpc/client/download.h"
#include "rpc/client/watch.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"

#include <stdio.h>

struct printer {
    struct client *client;
    bool names_ranks, flushes;
};

static void print_line(void *context, uint32_t journal, const char *text, size_t length)
{
    const struct printer *printer = context;
    if (printer->names_ranks)
        printf("[rank %u] ", journal_rank(journal));
    fwrite(text, 1, length, stdout);
    if (printer->names_ranks && text[length - 1] != '\n')
        putchar('\n');
    if (printer->flushes)
        fflush(stdout);
    printer->client->is_abandoned = ferror(stdout); /* as when `head` has had enough */
}

static enum status print_journals(struct remote *remote, uint32_t first, uint32_t end, struct error *err)
{
    bool follows = remote->arguments->values[FLAG_FOLLOW] != NULL;
    struct printer printer = {&remote->client, end == UINT32_MAX, follows};
    struct watching watching = {remote->job, first, end, follows, .line = print_line, .context = &printer};
    enum status status = client_watch(&remote->client, &watching, err);
    if (status == STATUS_OK && end != UINT32_MAX && first > JOURNAL_EVENTS &&
        journal_rank(first) >= watching.info->max_workers)
        status = error_set(err, STATUS_INVALID, "--rank: job %u has no rank above %lld", remote->job,
                           (long long)watching.info->max_workers - 1);
    message_free(watching.info);
    return remote->client.is_abandoned ? STATUS_OK : status;
}

static enum status print_events(struct remote *remote, struct error *err)
{
    return print_journals(remote, JOURNAL_EVENTS, JOURNAL_FIRST_LOG, err);
}

static enum status print_logs(struct remote *remote, struct error *err)
{
    int64_t rank = -1;
    enum status status =
        argument_integer("--rank", remote->arguments->values[FLAG_RANK], 0, UINT16_MAX, &rank, err);
    if (status != STATUS_OK || rank < 0)
        return status == STATUS_OK ? print_journals(remote, JOURNAL_FIRST_LOG, UINT32_MAX, err) : status;
    return print_journals(remote, journal_of_rank((uint32_t)rank, false),
                          journal_of_rank((uint32_t)rank + 1, false), err);
}

static enum status await_end(struct remote *remote, struct error *err)
{
    struct watching watching = {.job = remote->job};
    enum status status = client_await_job(&remote->client, &watching, err);
    if (watching.outcome != STATUS_OK)
        error_prefix(err, "job %u %s", remote->job,
                     status == STATUS_INTERRUPTED ? "was cancelled" : "failed");
    return status == STATUS_OK ? status : STATUS_FAILED;
}

static enum status fetch(struct remote *remote, struct error *err)
{
    const char *folder = remote->arguments->values[FLAG_OUT];
    if (!folder)
        return error_set(err, STATUS_INVALID, "usage: troupe fetch %s", command_fetch.usage);

    bool has_ended;
    enum status status = client_fetch_results(&remote->client, remote->job, folder, &has_ended, err);
    if (status == STATUS_OK && !has_ended)
        fprintf(stderr, "warning: job %u has not ended, so these are its results so far\n", remote->job);
    if (status != STATUS_OK || !has_ended)
        return status;

    void *receipt; /* if this fails, the results are only kept for longer */
    client_ask_about_job(&remote->client, "MarkFetched", remote->job, &receipt, &(struct error){0});
    message_free(receipt);
    return STATUS_OK;
}

const struct command command_events = {
    .name = "events",
    .usage = "JOB [--follow]",
    .summary = "prints a job's events.jsonl",
    .details = "Prints the lines of a job's events.jsonl.",
    .flags = TAKES(FOLLOW) | TAKES(CLUSTER),
    .operand_count = 1,
    .act = print_events,
    .is_about_a_job = true,
};

const struct command command_logs = {
    .name = "logs",
    .usage = "JOB [--follow] [--rank N]",
    .summary = "prints what its workers wrote",
    .details = "Prints what a job's workers wrote to stdout and stderr, each line after its rank.",
    .flags = TAKES(FOLLOW) | TAKES(RANK) | TAKES(CLUSTER),
    .operand_count = 1,
    .act = print_logs,
    .is_about_a_job = true,
};

const struct command command_wait = {
    .name = "wait",
    .usage = "JOB",
    .summary = "waits for it to end",
    .details =
        "Waits for a job to end, through restarts of the scheduler. Exits with 0 only if it succeeded.",
    .flags = TAKES(CLUSTER),
    .operand_count = 1,
    .act = await_end,
    .is_about_a_job = true,
};

const struct command command_fetch = {
    .name = "fetch",
    .usage = "JOB --out DIR",
    .summary = "copies its results here",
    .details = "Copies a job's results, as they are now, into a folder like the one that `run` writes.\n"
               "Repeat it to get what has changed since.",
    .flags = TAKES(OUT) | TAKES(CLUSTER),
    .operand_count = 1,
    .act = fetch,
    .is_about_a_job = true,
};
