/* `troupe jobs` and `actors`. */
#include "base/clock.h"
#include "base/scalar.h"
#include "cli/remote.h"
#include "cli/status.h"
#include "cli/table.h"
#include "rpc/client/job_list.h"
#include "rpc/job/owner_settings.h"
#include "rpc/proto/message.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ENDED_IN_TABLE = 100, COMMAND_BYTES = 48, WHY_BYTES = 160 };

/* The filter */

static enum status read_states(const struct strings *lists, struct strings *out, struct error *err)
{
    static const char *const states[] = {"queued", "running", "succeeded", "failed", "cancelled", NULL};
    bool is_good = true;
    for (size_t i = 0; is_good && i < lists->count; i++) {
        char *copy = string_copy(lists->items[i]);
        for (char *rest = copy, *word; is_good && (word = strsep(&rest, ","));) {
            int index;
            if ((is_good = scalar_choice(word + strspn(word, " "), states, &index, err)))
                strings_add(out, string_copy(states[index]));
        }
        free(copy);
    }
    return is_good ? STATUS_OK : error_wrap(err, STATUS_INVALID, "--state");
}

static bool read_date(const char *text, double *out)
{
    static const char *const formats[] = {"%F", "%F %R", "%F %T", "%FT%R", "%FT%T"};
    struct tm date = {0};
    bool is_day = strcmp(text, "today") == 0 || strcmp(text, "yesterday") == 0, is_read = is_day;
    if (is_day) {
        localtime_r(&(time_t){time(NULL)}, &date);
        date = (struct tm){
            .tm_year = date.tm_year, .tm_mon = date.tm_mon, .tm_mday = date.tm_mday - (*text == 'y')};
    }
    for (size_t i = 0; !is_read && i < COUNT_OF(formats) && strspn(text, "0123456789") == strlen("YYYY");
         i++) {
        date = (struct tm){0};
        const char *rest = strptime(text, formats[i], &date);
        is_read = rest && !*rest;
    }

    int day = date.tm_mday;
    date.tm_isdst = -1;
    *out = (double)mktime(&date);
    return is_read && (is_day || date.tm_mday == day); /* mktime takes February 30 for a day in March */
}

static enum status read_since(const char *text, double *out, struct error *err)
{
    int64_t ago_ms;
    if (read_date(text, out))
        return STATUS_OK;
    if (scalar_duration(text, (struct bounds){.most = 1e15, .needs_unit = true}, &ago_ms, err)) {
        *out = clock_unix_seconds() - (double)ago_ms / 1e3;
        return STATUS_OK;
    }
    return error_set(err, STATUS_INVALID,
                     "--since: expected a time such as 30m, 2h or 7d, today, yesterday, or a date such as "
                     "2027-01-31 or '2027-01-31 09:00', found %s",
                     format_quoted(text).string);
}

/* The filter borrows `states`, which the caller frees. */
static enum status read_filter(const struct arguments *arguments, struct strings *states, JobFilter *filter,
                               struct error *err)
{
    const char *const *values = arguments->values;
    bool wants_all = values[FLAG_LIMIT] ? strcmp(values[FLAG_LIMIT], "all") == 0 : values[FLAG_JSON] != NULL;
    int64_t limit = wants_all ? UINT32_MAX : ENDED_IN_TABLE;
    enum status status = read_states(&arguments->lists[FLAG_STATE_FILTER], states, err);
    if (status == STATUS_OK && !wants_all)
        status = argument_integer("--limit", values[FLAG_LIMIT], 0, UINT32_MAX, &limit, err);
    if (status == STATUS_OK && values[FLAG_SINCE])
        status = read_since(values[FLAG_SINCE], &filter->since, err);

    filter->states = states->items;
    filter->n_states = states->count;
    filter->name = values[FLAG_NAME_FILTER] ? (char *)values[FLAG_NAME_FILTER] : filter->name;
    filter->name_is_glob = true;
    filter->owner = values[FLAG_OWNER] ? (char *)values[FLAG_OWNER] : filter->owner;
    filter->max_live = UINT32_MAX;
    filter->max_ended = (uint32_t)limit;
    return status;
}

/* The table */

/* Several people may share the cluster's own token, so its jobs are shown with their Unix users. */
static void add_owner(struct table *table, const JobInfo *job)
{
    if (strcmp(job->owner, OWNER_OF_CLUSTER) == 0 && *job->submitter)
        table_add(table, "%s (%.*s)", job->owner, (int)strcspn(job->submitter, "@"), job->submitter);
    else
        table_add(table, "%s", job->owner);
}

static void add_row(struct table *table, const JobInfo *job, bool of_actors)
{
    char *title = job_title(job), *why = job_explain(job);
    why[strcspn(why, "\n")] = '\0';
    table_add(table, "%s", job->id);
    table_add(table, "%s", *title ? title : "-");
    add_owner(table, job);
    table_add(table, "%s", job->state);
    table_add(table, "%s", format_date(job->submitted, false).string);
    table_add(table, "%s", format_running_time(job).string);
    table_add(table, "%zu/%" PRId64, job->n_workers, job->max_workers);
    if (strcmp(job->kind, "training") == 0)
        table_add(table, "%" PRId64, job->step);
    else
        table_add(table, "%s", of_actors ? job->kind : "-");
    table_add_short(table, *job->command ? job->command : "-", COMMAND_BYTES);
    table_add_short(table, why, WHY_BYTES);
    free(why);
    free(title);
}

static void print_jobs(const JobList *list, bool of_actors)
{
    struct table table =
        table_with_header(of_actors ? "ID\tNAME\tOWNER\tSTATE\tSUBMITTED\tTIME\tWORKERS\tKIND\tPLUGIN\tWHY"
                                    : "ID\tNAME\tOWNER\tSTATE\tSUBMITTED\tTIME\tWORKERS\tSTEP\tCOMMAND\tWHY");
    for (size_t i = 0; i < list->n_jobs; i++)
        add_row(&table, list->jobs[i], of_actors);
    table_print(&table);
}

static enum status list(struct remote *remote, bool of_actors, struct error *err)
{
    struct strings states = {0};
    JobList *jobs = NULL;
    JobFilter filter = JOB_FILTER__INIT;
    filter.of_actors = of_actors;
    enum status status = read_filter(remote->arguments, &states, &filter, err);
    if (status == STATUS_OK)
        status = client_list_jobs(&remote->client, filter, &jobs, err);

    if (status == STATUS_OK && remote->arguments->values[FLAG_JSON])
        print_json_list((void *const *)jobs->jobs, jobs->n_jobs);
    else if (status == STATUS_OK)
        print_jobs(jobs, of_actors);
    if (status == STATUS_OK && jobs->ended_before && !remote->arguments->values[FLAG_LIMIT] &&
        fflush(stdout) == 0)
        fprintf(stderr, "of those that have ended, these are the newest %d; `--limit all` shows every one\n",
                ENDED_IN_TABLE);
    message_free(jobs);
    strings_free(&states);
    return status;
}

static enum status list_jobs(struct remote *remote, struct error *err)
{
    return list(remote, false, err);
}

static enum status list_actors(struct remote *remote, struct error *err)
{
    return list(remote, true, err);
}

#define USAGE "[--state LIST] [--name GLOB] [--since WHEN] [--owner NAME] [--limit N] [--json]"
#define FLAGS \
    (TAKES(STATE_FILTER) | TAKES(NAME_FILTER) | TAKES(SINCE) | TAKES(OWNER) | TAKES(LIMIT) | TAKES(JSON) | \
     TAKES(CLUSTER))

const struct command command_jobs = {
    .name = "jobs",
    .usage = USAGE,
    .summary = "lists a cluster's jobs",
    .details =
        "Lists your jobs that wait or run, and those that have ended and are still kept. An administrator sees\n"
        "everyone's.",
    .flags = FLAGS,
    .act = list_jobs,
};

const struct command command_actors = {
    .name = "actors",
    .usage = USAGE,
    .summary = "lists its actors and placement groups",
    .details =
        "Lists actors and placement groups. `status`, `logs` and `cancel` take their ids and names too.",
    .flags = FLAGS,
    .act = list_actors,
};
