#include "cli/job_names.h"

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

/* Enough of the newest to hold a whole array, and to tell whether there is an older job. */
static enum status ask(struct client *client, JobFilter filter, bool needs_many, JobList **out,
                       struct error *err)
{
    filter.max_live = UINT32_MAX;
    filter.max_ended = needs_many ? JOB_MAX_ARRAY + 1 : 2;
    enum status status = client_list_jobs(client, filter, out, err);
    if (status != STATUS_OK || needs_many || !has_array(*out))
        return status;

    message_free(*out);
    return ask(client, filter, true, out, err);
}

/* The caller's jobs of that name, or else their actors, or else others'. */
static enum status list_named(struct client *client, const char *name, bool needs_many, JobList **out,
                              struct error *err)
{
    JobFilter filter = JOB_FILTER__INIT;
    filter.name = (char *)name;
    enum status status = STATUS_OK;
    for (int try = 0; status == STATUS_OK && try < 4 && !(*out && (*out)->n_jobs > 0); try++) {
        filter.are_own = try < 2;
        filter.of_actors = try % 2;
        message_free(*out);
        status = ask(client, filter, needs_many, out, err);
    }
    return status;
}

static void keep_if(JobList *list, bool (*is_kept)(const JobInfo *, int64_t), int64_t argument)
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

static bool has_index(const JobInfo *job, int64_t index)
{
    return job->indexed_case && job->array_index == index;
}

static bool is_live(const JobInfo *job, int64_t unused)
{
    (void)unused;
    return !job->end_case;
}

/* The jobs of an array share one. */
static int64_t submission_of(const JobInfo *job)
{
    return strtoll(job->arrayed_case ? job->array : job->id, NULL, 10);
}

static bool is_of_submission(const JobInfo *job, int64_t submission)
{
    return submission_of(job) == submission;
}

static enum status list_candidates(struct client *client, const char *typed, JobList **out, struct error *err)
{
    enum status status = list_named(client, typed, false, out, err);
    if (status != STATUS_OK || (*out)->n_jobs > 0 || fnmatch("?*\\[+([0-9])]", typed, FNM_EXTMATCH) != 0)
        return status;

    const char *bracket = strrchr(typed, '[');
    char *name = string_format("%.*s", (int)(bracket - typed), typed);
    status = list_named(client, name, true, out, err);
    keep_if(*out, has_index, strtoll(bracket + 1, NULL, 10));
    free(name);
    return status;
}

static bool has_live(const JobList *list)
{
    for (size_t i = 0; i < list->n_jobs; i++)
        if (is_live(list->jobs[i], 0))
            return true;
    return false;
}

/* Leaves the jobs of one submission in the list. */
static enum status choose(JobList *list, const char *typed, enum job_naming naming, bool takes_array,
                          struct error *err)
{
    bool is_among_live = naming == NAMES_LIVE && has_live(list);
    if (is_among_live)
        keep_if(list, is_live, 0);
    if (list->n_jobs == 0)
        return error_set(err, STATUS_FAILED, "there is no job %s; `troupe jobs` lists them",
                         format_quoted(typed).string);

    const JobInfo *oldest = list->jobs[0], *newest = list->jobs[list->n_jobs - 1];
    if ((is_among_live || naming == NAMES_ONLY) && submission_of(oldest) != submission_of(newest))
        return error_set(err, STATUS_FAILED, "several jobs%s are named %s, such as %s and %s; give their ids",
                         is_among_live ? " that have not ended" : "", format_quoted(typed).string, oldest->id,
                         newest->id);

    keep_if(list, is_of_submission, submission_of(newest));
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
    enum status status = list_candidates(client, typed, &list, err);
    if (status == STATUS_OK)
        status = choose(list, typed, naming, takes_array, err);
    for (size_t i = 0; status == STATUS_OK && i < list->n_jobs; i++)
        *APPEND(out->items, out->count) = job_info_id(list->jobs[i]);
    message_free(list);
    return status;
}
