/* `troupe submit`. */
#include "base/file.h"
#include "cli/preflight.h"
#include "cli/progress.h"
#include "cli/remote.h"
#include "cli/trace.h"
#include "rpc/client/download.h"
#include "rpc/client/watch.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static enum status show_to_the_end(struct remote *remote, const struct preflight *preflight,
                                   struct error *err)
{
    struct progress progress;
    progress_start(&progress, preflight->total_steps, preflight->job->trainer->log_every);

    void *reply;
    client_ask_about_job(&remote->client, "Jobs", remote->job, &reply, err);
    const JobInfo *info = reply;
    if (info && info->why_case == JOB_INFO__WHY_REASON)
        progress_print(&progress, "job %u waits: %s", remote->job, info->reason);
    message_free(reply);

    struct watching watching = {remote->job, .end_journal = UINT32_MAX, .line = progress_line,
                                .context = &progress};
    enum status status = client_await_job(&remote->client, &watching, err);
    progress_clear(&progress);
    progress_free(&progress);
    return status == STATUS_OK ? status : error_wrap(err, STATUS_FAILED, "job %u", remote->job);
}

static enum status fetch_trace(struct remote *remote, const char *path, enum status status, struct error *err)
{
    struct error failure;
    char *copy = string_format("%s.%d" OUTPUT_PARTIAL, path, getpid());
    FileQuery query = FILE_QUERY__INIT;
    query.source = FILE_SOURCE__RESULTS;
    query.job = remote->job;
    query.folder = OUTPUT_TRACE;
    if (client_download_folder(&remote->client, &query, copy, &failure) == STATUS_OK)
        status = trace_export(copy, path, status, err);
    else if (status == STATUS_OK)
        status = error_set(err, STATUS_FAILED, "the job succeeded, but --trace: %s", failure.message);
    path_remove(copy);
    free(copy);
    return status;
}

static enum status submit(struct remote *remote, struct error *err)
{
    struct preflight preflight;
    const char *trace = remote->arguments->values[FLAG_TRACE];
    enum status status = trace_check(trace, err);
    if (status == STATUS_OK)
        status = preflight_check(remote->arguments, 0, &preflight, err);
    if (status != STATUS_OK)
        return status;

    exit_on_interrupt_saying("troupe: interrupted; " CLIENT_MAY_BE_QUEUED "\n");
    status = client_submit_job(&remote->client, preflight.job, &remote->job, err);
    if (status == STATUS_OK && (printf("%u\n", remote->job) < 0 || fflush(stdout) != 0))
        status = error_set_errno(err, STATUS_FAILED, "job %u is queued, but its id could not be written",
                                 remote->job);
    exit_on_interrupt();

    if (status == STATUS_OK && (remote->arguments->values[FLAG_WAIT] || trace))
        status = show_to_the_end(remote, &preflight, err);
    if (remote->job && trace)
        status = fetch_trace(remote, trace, status, err);
    message_free(preflight.job);
    return status;
}

const struct command command_submit = {
    .name = "submit",
    .usage =
        "JOB.yaml [--set KEY=VALUE]... [--resume FROM] [--wait] [--trace FILE]\n"
        "       troupe submit -n N [-r FILE] [--env NAME]... [--set KEY=VALUE]... [--resume FROM] [--wait] -- COMMAND...",
    .summary = "queues a job or a command on a cluster, and prints its id",
    .details =
        "Checks the job, uploads the files that it names by relative paths, and queues it. A command takes its\n"
        "folder along, but for cluster files, .env and what git ignores. Ctrl-C during --wait leaves the job\n"
        "running.",
    .flags = TAKES(COPIES) | TAKES(SET) | TAKES(REQUIREMENTS) | TAKES(ENV) | TAKES(RESUME) | TAKES(WAIT) |
             TAKES(TRACE) | TAKES(CLUSTER),
    .operand_count = 1,
    .act = submit,
};
