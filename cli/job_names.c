#include "cli/job_names.h"

#include "base/string_map.h"
#include "rpc/client/job_list.h"
#include "rpc/job/job.h"
#include "rpc/proto/message.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

bool is_job_id(const char *typed)
{
    return *typed && !typed[strspn(typed, "0123456789")];
}

static bool has_array(const JobList *list)
{
    for (size_t i = 0; i < list->n_jobs; i++)
        if (list->jobs[i]->arrayed_case)
            return true;
    return false;
}

/* Enough of the newest to hold a whole array with its reruns, and to tell whether there is an older job. */
static enum status ask(struct client *client, JobFilter filter, bool needs_many, JobList **out,
                       struct error *err)
{
    filter.max_live = UINT32_MAX;
    filter.max_ended = needs_many ? 2 * JOB_MAX_ARRAY : 2;
    enum status status = client_list_jobs(client, filter, out, err);
    if (status != STATUS_OK || needs_many || !has_array(*out))
        return status;

    message_free(*out);
    return ask(client, filter, true, out, err);
}

/* The caller's jobs of that name, or else their actors, or else others' unless they are to be removed. */
static enum status list_named(struct client *client, const char *name, enum job_naming naming,
                              bool needs_many, JobList **out, struct error *err)
{
    static const struct {
        bool are_own, of_actors;
    } searches[] = {{true, false}, {true, true}, {false, false}, {false, true}};

    JobFilter filter = JOB_FILTER__INIT;
    filter.name = (char *)name;
    enum status status = STATUS_OK;
    for (size_t i = 0; i < COUNT_OF(searches) && (searches[i].are_own || naming != NAMES_ONLY); i++) {
        filter.are_own = searches[i].are_own;
        filter.of_actors = searches[i].of_actors;
        message_free(*out);
        status = ask(client, filter, needs_many, out, err);
        if (status != STATUS_OK || (*out)->n_jobs > 0)
            break;
    }
    return status;
}

static void keep_if(JobList *list, bool (*is_kept)(const JobInfo *, const void *), const void *argument)
{
    size_t kept = 0;
    for (size_t i = 0; i < list->n_jobs; i++) {
        if (is_kept(list->jobs[i], argument))
            list->jobs[kept++] = list->jobs[i];
        else
            message_free(list->jobs[i]);
    }
    list->n_jobs = kept;
}

static bool has_index(const JobInfo *job, const void *index)
{
    return job->indexed_case && job->array_index == *(const int64_t *)index;
}

static bool is_live(const JobInfo *job, const void *unused)
{
    (void)unused;
    return !job->end_case;
}

/* The jobs of an array share one. */
static int64_t submission_of(const JobInfo *job)
{
    return strtoll(job->arrayed_case ? job->array : job->id, NULL, 10);
}

static bool is_of_submission(const JobInfo *job, const void *submission)
{
    return submission_of(job) == *(const int64_t *)submission;
}

static enum status list_candidates(struct client *client, const char *typed, enum job_naming naming,
                                   JobList **out, struct error *err)
{
    enum status status = list_named(client, typed, naming, false, out, err);
    if (status != STATUS_OK || (*out)->n_jobs > 0 || fnmatch("?*\\[+([0-9])]", typed, FNM_EXTMATCH) != 0)
        return status;

    const char *bracket = strrchr(typed, '[');
    char *name = string_format("%.*s", (int)(bracket - typed), typed);
    status = list_named(client, name, naming, true, out, err);
    keep_if(*out, has_index, &(int64_t){strtoll(bracket + 1, NULL, 10)});
    for (size_t i = 0; i < (*out)->n_jobs; i++) /* it and its reruns are like any jobs that have one name */
        message_set_string(&(*out)->jobs[i]->array, string_copy((*out)->jobs[i]->id));
    free(name);
    return status;
}

static bool has_live(const JobList *list)
{
    for (size_t i = 0; i < list->n_jobs; i++)
        if (is_live(list->jobs[i], NULL))
            return true;
    return false;
}

static bool is_newest_of_index(const JobInfo *job, const void *newest)
{
    return string_map_get(newest, format_number((double)job->array_index).string) == job;
}

/* Of the jobs that have one index, which are an array's first and its reruns, keeps the newest. */
static void drop_superseded(JobList *list)
{
    struct string_map newest = {0};
    for (size_t i = 0; i < list->n_jobs; i++)
        string_map_put(&newest, format_number((double)list->jobs[i]->array_index).string)->value =
            list->jobs[i];
    keep_if(list, is_newest_of_index, &newest);
    string_map_free(&newest, NULL);
}

/* Leaves the jobs of one submission in the list. */
static enum status choose(JobList *list, const char *typed, enum job_naming naming, bool takes_array,
                          struct error *err)
{
    bool is_among_live = naming == NAMES_LIVE && has_live(list);
    if (is_among_live)
        keep_if(list, is_live, NULL);
    if (list->n_jobs == 0)
        return error_set(err, STATUS_FAILED, "there is no job %s%s; `troupe jobs` lists them",
                         format_quoted(typed).string, naming == NAMES_ONLY ? " of your own" : "");

    const JobInfo *oldest = list->jobs[0], *newest = list->jobs[list->n_jobs - 1];
    if ((is_among_live || naming == NAMES_ONLY) && submission_of(oldest) != submission_of(newest))
        return error_set(err, STATUS_FAILED, "several jobs%s are named %s, such as %s and %s; give their ids",
                         is_among_live ? " that have not ended" : "", format_quoted(typed).string, oldest->id,
                         newest->id);

    keep_if(list, is_of_submission, &(int64_t){submission_of(newest)});
    if (naming == NAMES_NEWEST)
        drop_superseded(list);
    if (list->n_jobs > 1 && !takes_array)
        return error_set(err, STATUS_FAILED, "%s is an array; choose one of its jobs, as in '%s[%lld]'",
                         format_quoted(typed).string, typed, (long long)list->jobs[0]->array_index);
    return STATUS_OK;
}

enum status jobs_find(struct client *client, const char *typed, enum job_naming naming, bool takes_array,
                      struct job_ids *out, struct error *err)
{
    int64_t id = 0;
    if (is_job_id(typed) && argument_integer("", typed, 1, UINT32_MAX, &id, err) == STATUS_OK) {
        *APPEND(out->items, out->count) = (uint32_t)id;
        return STATUS_OK;
    }
    if (!*typed) /* which as a filter would select all */
        return error_set(err, STATUS_INVALID, "expected a job's id or name, found ''");

    JobList *list = NULL;
    enum status status = list_candidates(client, typed, naming, &list, err);
    if (status == STATUS_OK)
        status = choose(list, typed, naming, takes_array, err);
    for (size_t i = 0; status == STATUS_OK && i < list->n_jobs; i++)
        *APPEND(out->items, out->count) = job_info_id(list->jobs[i]);
    message_free(list);
    return status;
}
