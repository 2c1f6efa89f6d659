/* `troupe events`, `wait` and `fetch`. */
#include "cli/follow.h"

#include "cli/status.h"
#include "rpc/client/download.h"
#include "rpc/client/watch.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"

#include <stdio.h>
#include <stdlib.h>

static void print_event(void *context, uint32_t journal, const char *text, size_t length)
{
    (void)journal;
    struct remote *remote = context;
    fwrite(text, 1, length, stdout);
    if (remote->arguments->values[FLAG_FOLLOW])
        fflush(stdout);
    remote->client.is_abandoned = ferror(stdout); /* as when `head` has had enough */
}

static enum status print_events(struct remote *remote, struct error *err)
{
    struct watching watching = {remote->job,         JOURNAL_EVENTS,
                                JOURNAL_FIRST_LOG,   remote->arguments->values[FLAG_FOLLOW] != NULL,
                                .line = print_event, .context = remote};
    enum status status = client_watch(&remote->client, &watching, err);
    message_free(watching.info);
    return remote->client.is_abandoned ? STATUS_OK : status;
}

static enum status await_end(struct remote *remote, struct error *err)
{
    struct watching watching = {remote->job, .follows = true};
    enum status status = client_watch(&remote->client, &watching, err);
    if (status == STATUS_OK && watching.outcome != STATUS_OK) {
        char *why = job_explain(watching.info);
        status = error_set(err, STATUS_FAILED, "job %u %s: %s", remote->job,
                           watching.outcome == STATUS_INTERRUPTED ? "was cancelled" : "failed", why);
        free(why);
    }
    message_free(watching.info);
    return status;
}

enum status await_jobs(struct remote *remote, struct error *err)
{
    return remote_for_each(remote, await_end, err);
}

static enum status fetch(struct remote *remote, struct error *err)
{
    const char *folder = remote->arguments->values[FLAG_OUT];
    if (!folder)
        return error_set(err, STATUS_INVALID, "usage: troupe fetch %s", command_fetch.usage);
    if (remote->arguments->values[FLAG_CODE])
        return client_fetch_code(&remote->client, remote->job, folder, err);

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
    .names_jobs = NAMES_NEWEST,
};

const struct command command_wait = {
    .name = "wait",
    .usage = "JOB...",
    .summary = "waits for jobs to end",
    .details =
        "Waits for the jobs to end, through restarts of the scheduler. Exits with 0 only if all succeeded.",
    .flags = TAKES(CLUSTER),
    .operand_count = 1,
    .takes_more_operands = true,
    .act = await_jobs,
    .names_jobs = NAMES_NEWEST,
};

const struct command command_fetch = {
    .name = "fetch",
    .usage = "JOB --out DIR [--code]",
    .summary = "copies its results here, or its code",
    .details = "Copies a job's results, as they are now, into a folder like the one that `run` writes.\n"
               "Repeat it to get what has changed since.",
    .flags = TAKES(OUT) | TAKES(CODE) | TAKES(CLUSTER),
    .operand_count = 1,
    .act = fetch,
    .names_jobs = NAMES_NEWEST,
};
