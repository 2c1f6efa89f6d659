/* `troupe status`. */
#include "cli/status.h"

#include "base/clock.h"
#include "cli/remote.h"
#include "cli/table.h"
#include "rpc/proto/json.h"
#include "rpc/proto/message.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

char *job_title(const JobInfo *job)
{
    return job->indexed_case ? string_format("%s[%" PRId64 "]", job->name, job->array_index)
                             : string_copy(job->name);
}

/* NULL unless it has one that it has not got over. */
static const FailureInfo *present_failure(const JobInfo *job)
{
    bool has_gone_on = strcmp(job->state, "succeeded") == 0 || strcmp(job->state, "cancelled") == 0;
    return job->failed_case && !job->failure->was_survived && !has_gone_on ? job->failure : NULL;
}

char *job_explain(const JobInfo *job)
{
    const FailureInfo *failure = job->why_case == JOB_INFO__WHY_ERROR ? present_failure(job) : NULL;
    const char *why = job->why_case ? job->reason : "";
    if (!failure || strstr(why, failure->summary))
        return string_copy(why);
    if (strstr(why, failure->cause))
        return string_format("%s; %s", failure->summary, why);
    return string_format("rank %" PRId64 ": %s; %s", failure->rank, failure->summary, why);
}

struct short_string format_running_time(const JobInfo *job)
{
    struct short_string short_string = {"-"};
    int64_t seconds = (int64_t)((job->end_case ? job->ended : clock_unix_seconds()) - job->started);
    seconds = seconds > 0 ? seconds : 0;
    if (job->start_case)
        snprintf(short_string.string, sizeof short_string.string, "%" PRId64 ":%02" PRId64 ":%02" PRId64,
                 seconds / 3600, seconds / 60 % 60, seconds % 60);
    return short_string;
}

static void print_failure(const FailureInfo *failure, const char *how)
{
    print_plain("rank %" PRId64 " %s, on node %s at %s%s%s", failure->rank, how, failure->node,
                format_date(failure->time, true).string, *failure->summary ? ": " : "", failure->summary);
    for (const char *line = failure->output; *line; line += *line == '\n') {
        int length = (int)strcspn(line, "\n");
        print_plain("  | %.*s", length, line);
        line += length;
    }
}

static void print_outcome(const JobInfo *job)
{
    const FailureInfo *failure = present_failure(job);
    const char *why = job->why_case ? job->reason : "";
    if (failure)
        print_failure(failure, "failed first");
    if (failure && !strstr(why, failure->cause))
        print_plain("%s", failure->cause);
    if (*why)
        print_plain("%s", why);
    if (job->ending_case && job->start_case)
        printf("exit code %" PRId64 "\n", job->exit_code);
}

static void print_history(const JobInfo *job)
{
    if (job->start_case && strcmp(job->kind, "command") == 0)
        printf("time %s, restarts %" PRId64 ", moves %" PRId64 ", resizes %" PRId64 "\n",
               format_running_time(job).string, job->restarts, job->moves, job->resizes);
    else if (job->start_case && strcmp(job->kind, "training") == 0)
        printf("step %" PRId64 ", time %s, failures survived %" PRId64 "\n", job->step,
               format_running_time(job).string, job->restarts);
    else if (job->start_case)
        printf("time %s, failures survived %" PRId64 "\n", format_running_time(job).string, job->restarts);

    print_plain("submitted %s by %s%s%s%s%s%s%s%s", format_date(job->submitted, true).string, job->owner,
                *job->submitter ? " (" : "", job->submitter, *job->submitter ? ")" : "",
                job->rerun_case ? ", as a rerun of job " : "", job->rerun_case ? job->rerun_of : "",
                *job->command ? ": " : "", job->command);
}

static void print_workers(const JobInfo *job)
{
    struct table table = {.columns = 4};
    for (size_t i = 0; i < job->n_workers; i++) {
        const WorkerInfo *worker = job->workers[i];
        table_add(&table, "rank %" PRId64, worker->rank);
        table_add(&table, "node %s", worker->node);
        table_add(&table, "pid %" PRId64, worker->pid);
        table_add(&table, "%s%s", worker->trouble_case ? "stuck " : "",
                  worker->trouble_case ? worker->stuck : worker->state);
    }
    table_print(&table);

    for (size_t i = 0; i < job->n_suspects; i++) {
        const SuspectInfo *suspect = job->suspects[i];
        if (suspect->avoided_for > 0)
            print_plain("node %s is avoided for %.0fs more: %s", suspect->node, suspect->avoided_for,
                        suspect->reason);
        else
            print_plain("node %s was avoided: %s", suspect->node, suspect->reason);
    }
}

static void print_status(const JobInfo *job)
{
    char *title = job_title(job);
    print_plain("%s %s%s%s%s: %s", job->kind, job->id, *title ? " (" : "", title, *title ? ")" : "",
                job->state);
    free(title);

    print_outcome(job);
    print_history(job);
    print_workers(job);
    if (job->failed_case && !present_failure(job)) {
        print_failure(job->failure, "had the latest failure");
        print_plain("%s", job->failure->cause);
    }
}

static enum status show_status(struct remote *remote, struct error *err)
{
    void *job;
    enum status status = client_ask_about_job(&remote->client, "Status", remote->job, &job, err);
    if (status == STATUS_OK && remote->arguments->values[FLAG_JSON]) {
        struct text json = {0};
        message_write_json(job, &json);
        puts(json.data);
        text_free(&json);
    } else if (status == STATUS_OK) {
        print_status(job);
    }
    message_free(job);
    return status;
}

const struct command command_status = {
    .name = "status",
    .usage = "JOB [--json]",
    .summary = "shows a job's state and workers, and why it waits or failed",
    .details =
        "Shows a job's state, and why it waits or why it failed, with the traceback or the last lines of the rank\n"
        "that failed first. Then each worker, with the phase of any that is stuck. Here and elsewhere, JOB is an id\n"
        "or a name. A name stands for your newest job that has it, and NAME[INDEX] for one job of an array.",
    .flags = TAKES(JSON) | TAKES(CLUSTER),
    .operand_count = 1,
    .act = show_status,
    .names_jobs = NAMES_NEWEST,
};
