/* `troupe jobs`, `actors`, `nodes` and `status`. */
#include "base/clock.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "cli/remote.h"
#include "rpc/proto/json.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_COLUMNS = 8 };

/* `rows` has a tab after each cell but a row's last. Frees it. */
static void print_table(struct text *rows)
{
    size_t widths[MAX_COLUMNS] = {0};
    for (int pass = 0; pass < 2; pass++) {
        size_t column = 0;
        for (const char *cell = text_string(rows); *cell;) {
            size_t length = strcspn(cell, "\t\n"), *width = &widths[size_min(column, MAX_COLUMNS - 1)];
            bool is_last = cell[length] != '\t';
            *width = is_last ? *width : size_max(*width, length);
            if (pass == 1)
                printf("%-*.*s%s", is_last ? 0 : (int)*width, (int)length, cell, is_last ? "\n" : "  ");
            column = is_last ? 0 : column + 1;
            cell += length + (cell[length] != '\0');
        }
    }
    text_free(rows);
}

static void print_json(const struct replies *replies, bool is_list)
{
    struct text json = {0};
    for (size_t i = 0; i < replies->count; i++) {
        text_printf(&json, "%s", i ? ",\n " : "");
        message_write_json(replies->items[i], &json);
    }
    printf(is_list ? "[%s]\n" : "%s\n", text_string(&json));
    text_free(&json);
}

static struct short_string format_running_time(const JobInfo *job)
{
    struct short_string short_string = {"-"};
    int64_t seconds =
        (int64_t)((job->end_case ? job->ended : (double)clock_unix_microseconds() / 1e6) - job->started);
    seconds = seconds > 0 ? seconds : 0;
    if (job->start_case)
        snprintf(short_string.string, sizeof short_string.string, "%" PRId64 ":%02" PRId64 ":%02" PRId64,
                 seconds / 3600, seconds / 60 % 60, seconds % 60);
    return short_string;
}

static int by_id(const void *a, const void *b)
{
    return strverscmp((*(JobInfo *const *)a)->id, (*(JobInfo *const *)b)->id);
}

static void print_jobs(const struct replies *jobs)
{
    struct text rows = {0};
    text_printf(&rows, "ID\tNAME\tKIND\tSTATE\tWORKERS\tSTEP\tTIME\tWHY\n");
    for (size_t i = 0; i < jobs->count; i++) {
        const JobInfo *job = jobs->items[i];
        const char *why = job->why_case ? job->reason : "";
        text_printf(&rows, "%s\t%s\t%s\t%s\t%zu/%" PRId64 "\t%" PRId64 "\t%s\t%.*s\n", job->id,
                    *job->name ? job->name : "-", job->kind, job->state, job->n_workers, job->max_workers,
                    job->step, format_running_time(job).string, (int)strcspn(why, "\t\n"), why);
    }
    print_table(&rows);
}

static void print_nodes(const struct replies *nodes)
{
    struct text rows = {0};
    text_printf(&rows, "NAME\tSTATE\tADDRESS\tFREE CPUS\tFREE GPUS\tWORKERS\tLABELS\n");
    for (size_t i = 0; i < nodes->count; i++) {
        const NodeInfo *node = nodes->items[i];
        text_printf(&rows, "%s\t%s\t%s\t%" PRId64 "/%" PRId64 "\t%" PRId64 "/%" PRId64 "\t%" PRId64 "\t",
                    node->name, node->state, node->address, node->free_cpus, node->cpus, node->free_gpus,
                    node->gpus, node->workers);
        for (size_t j = 0; j < node->n_labels; j++)
            text_printf(&rows, "%s%s", j ? " " : "", node->labels[j]);
        text_printf(&rows, "\n");
    }
    print_table(&rows);

    for (size_t i = 0; i < nodes->count; i++) {
        const NodeInfo *node = nodes->items[i];
        if (node->why_case)
            printf("node %s: %.*s\n", node->name, (int)strcspn(node->reason, "\n"), node->reason);
    }
}

static void print_status(const struct replies *jobs)
{
    const JobInfo *job = jobs->items[0];
    printf("%s %s%s%s%s: %s\n", job->kind, job->id, *job->name ? " (" : "", job->name, *job->name ? ")" : "",
           job->state);
    if (job->why_case)
        printf("%s\n", job->reason);
    if (job->ending_case)
        printf("exit code %" PRId64 "\n", job->exit_code);
    if (job->start_case && strcmp(job->kind, "training") == 0)
        printf("step %" PRId64 ", ", job->step);
    if (job->start_case)
        printf("time %s, failures survived %" PRId64 "\n", format_running_time(job).string, job->restarts);

    struct text rows = {0};
    for (size_t i = 0; i < job->n_workers; i++) {
        const WorkerInfo *worker = job->workers[i];
        text_printf(&rows, "rank %" PRId64 "\tnode %s\tpid %" PRId64 "\t%s%s\n", worker->rank, worker->node,
                    worker->pid, worker->trouble_case ? "stuck " : "",
                    worker->trouble_case ? worker->stuck : worker->state);
    }
    print_table(&rows);

    for (size_t i = 0; i < job->n_suspects; i++) {
        const SuspectInfo *suspect = job->suspects[i];
        if (suspect->avoided_for > 0)
            printf("node %s is avoided for %.0fs more: %s\n", suspect->node, suspect->avoided_for,
                   suspect->reason);
        else
            printf("node %s was avoided: %s\n", suspect->node, suspect->reason);
    }
}

static enum status show(struct remote *remote, const char *method, bool of_actors,
                        void (*print)(const struct replies *), struct error *err)
{
    JobQuery query = JOB_QUERY__INIT;
    query.job = remote->job;
    query.of_actors = of_actors;
    struct replies replies;
    enum status status = client_ask(&remote->client, method, &query, remote->job ? 1 : 0, &replies, err);
    if (print == print_jobs && replies.count > 0)
        qsort(replies.items, replies.count, sizeof *replies.items, by_id);
    if (status == STATUS_OK && remote->arguments->values[FLAG_JSON])
        print_json(&replies, !remote->job);
    else if (status == STATUS_OK)
        print(&replies);
    replies_free(&replies);
    return status;
}

static enum status list_jobs(struct remote *remote, struct error *err)
{
    return show(remote, "Jobs", false, print_jobs, err);
}

static enum status list_actors(struct remote *remote, struct error *err)
{
    return show(remote, "Jobs", true, print_jobs, err);
}

static enum status list_nodes(struct remote *remote, struct error *err)
{
    return show(remote, "Nodes", false, print_nodes, err);
}

static enum status show_status(struct remote *remote, struct error *err)
{
    return show(remote, "Jobs", false, print_status, err);
}

const struct command command_jobs = {
    .name = "jobs",
    .usage = "[--json]",
    .summary = "lists a cluster's jobs",
    .details = "Lists the jobs that wait or run, and those that have ended and are still kept.",
    .flags = TAKES(JSON) | TAKES(CLUSTER),
    .act = list_jobs,
};

const struct command command_actors = {
    .name = "actors",
    .usage = "[--json]",
    .summary = "lists its actors and placement groups",
    .details = "Lists actors and placement groups. `status`, `logs` and `cancel` take their ids too.",
    .flags = TAKES(JSON) | TAKES(CLUSTER),
    .act = list_actors,
};

const struct command command_nodes = {
    .name = "nodes",
    .usage = "[--json]",
    .summary = "lists its nodes",
    .details = "Lists the nodes, with what is free on each, and why any is avoided.",
    .flags = TAKES(JSON) | TAKES(CLUSTER),
    .act = list_nodes,
};

const struct command command_status = {
    .name = "status",
    .usage = "JOB [--json]",
    .summary = "shows a job's state and workers, and why it waits or failed",
    .details = "Shows a job's state, why it waits or why it failed, and each worker, with the phase of any "
               "that is stuck.",
    .flags = TAKES(JSON) | TAKES(CLUSTER),
    .operand_count = 1,
    .act = show_status,
    .is_about_a_job = true,
};
