/* `troupe submit`. */
#include "cli/submit.h"

#include "base/file.h"
#include "cli/arrays.h"
#include "cli/follow.h"
#include "cli/preflight.h"
#include "cli/progress.h"
#include "cli/trace.h"
#include "rpc/client/download.h"
#include "rpc/client/watch.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static enum status show_to_the_end(struct remote *remote, const JobSpec *job, int64_t total_steps,
                                   struct error *err)
{
    struct progress progress;
    progress_start(&progress, total_steps, job->trainer->log_every);

    void *reply;
    client_ask_about_job(&remote->client, "Status", remote->job, &reply, err);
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

/* One value may have many ids, as `submit --array` prints them. */
static enum status find_awaited(struct remote *remote, Submission *submission, struct error *err)
{
    static const char separators[] = ", \n";
    const struct strings *given = &remote->arguments->lists[FLAG_AFTER];
    struct job_ids ids = {0};
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < given->count; i++) {
        bool is_list = !given->items[i][strspn(given->items[i], "0123456789, \n")] &&
                       strpbrk(given->items[i], "0123456789");
        char *copy = string_copy(given->items[i]);
        for (char *rest = copy, *word;
             status == STATUS_OK && (word = strsep(&rest, is_list ? separators : ""));)
            status = *word ? jobs_find(&remote->client, word, NAMES_NEWEST, true, &ids, err) : STATUS_OK;
        free(copy);
    }
    submission->after = ids.items;
    submission->n_after = ids.count;
    return status == STATUS_OK
               ? status
               : error_wrap(err, status == STATUS_FAILED ? STATUS_INVALID : status, "--after");
}

static enum status queue(struct remote *remote, Submission *submission, struct error *err)
{
    exit_on_interrupt_saying("troupe: interrupted; " CLIENT_MAY_BE_QUEUED "\n");
    enum status status = client_submit(&remote->client, submission, &remote->job, err);
    remote->jobs.count = 0;
    for (size_t i = 0; status == STATUS_OK && i < submission_count_jobs(submission); i++)
        printf("%u\n", *APPEND(remote->jobs.items, remote->jobs.count) = remote->job + (uint32_t)i);
    if (status == STATUS_OK && (fflush(stdout) != 0 || ferror(stdout)))
        status = error_set_errno(err, STATUS_FAILED, "job %u is queued, but its id could not be written",
                                 remote->job);
    exit_on_interrupt();
    return status;
}

enum status submit_and_follow(struct remote *remote, Submission *submission, int64_t total_steps,
                              struct error *err)
{
    const char *const *values = remote->arguments->values;
    enum status status = find_awaited(remote, submission, err);
    if (status == STATUS_OK && values[FLAG_ARRAY]) {
        message_free(submission->array);
        status = job_array_parse(values[FLAG_ARRAY], &submission->array, err);
    }
    if (status == STATUS_OK)
        status = queue(remote, submission, err);
    if (status != STATUS_OK || !(values[FLAG_WAIT] || values[FLAG_TRACE]))
        return status;

    if (remote->jobs.count > 1)
        return await_jobs(remote, err);
    status = show_to_the_end(remote, submission->spec, total_steps, err);
    return values[FLAG_TRACE] ? fetch_trace(remote, values[FLAG_TRACE], status, err) : status;
}

/* If --resume names no path here but a job, it is given that job's id, which `id` then holds. */
static void find_resumed(struct remote *remote, struct arguments *arguments, struct short_string *id)
{
    const char *from = arguments->values[FLAG_RESUME];
    struct job_ids found = {0};
    if (from && !is_job_id(from) && !path_exists(from) &&
        jobs_find(&remote->client, from, NAMES_NEWEST, false, &found, &(struct error){0}) == STATUS_OK) {
        *id = format_number(found.items[0]);
        arguments->values[FLAG_RESUME] = id->string;
    }
    free(found.items);
}

static enum status submit(struct remote *remote, struct error *err)
{
    struct preflight preflight;
    struct short_string resumed;
    struct arguments arguments = *remote->arguments;
    if (arguments.values[FLAG_TRACE] && arguments.values[FLAG_ARRAY])
        return error_set(err, STATUS_INVALID, "--trace is for one job, and cannot go with --array");

    find_resumed(remote, &arguments, &resumed);
    enum status status = trace_check(arguments.values[FLAG_TRACE], err);
    if (status == STATUS_OK)
        status = preflight_check(&arguments, 0, &preflight, err);
    if (status != STATUS_OK)
        return status;

    Submission *submission = submission_of_job(preflight.job, preflight.job);
    status = submit_and_follow(remote, submission, preflight.total_steps, err);
    message_free(submission);
    message_free(preflight.job);
    return status;
}

const struct command command_submit = {
    .name = "submit",
    .usage = "JOB.yaml [--set KEY=VALUE]... [--resume FROM] [--after JOB]... [--array LIST] [--wait]\n"
             "       troupe submit -n N [-r FILE] [--secret NAME]... [OPTIONS] -- COMMAND...",
    .summary = "queues a job or a command on a cluster, and prints its id",
    .details =
        "Checks the job, uploads the files that it names by relative paths, and queues it. A command takes its\n"
        "folder along, but for cluster files, .env and what git ignores. Ctrl-C during --wait leaves the job\n"
        "running.",
    .flags = TAKES(COPIES) | TAKES(JOB_NAME) | TAKES(SET) | TAKES(REQUIREMENTS) | TAKES(ENV) | TAKES(SECRET) |
             TAKES(RESUME) | TAKES(AFTER) | TAKES(ARRAY) | TAKES(WAIT) | TAKES(TRACE) | TAKES(CLUSTER),
    .operand_count = 1,
    .act = submit,
};
