#include "scheduler/dashboard/views.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "rpc/client/job_list.h"
#include "rpc/proto/json.h"
#include "rpc/proto/message.h"
#include "scheduler/dashboard/differences.h"
#include "scheduler/storage/results.h"

#include <stdlib.h>
#include <string.h>

enum {
    MAX_LIVE_JOBS_SHOWN = 500,
    MAX_ENDED_JOBS_SHOWN = 100,
    MAX_SERIES_SENT = 16,
    LOG_TAIL_BYTES = 32 << 10
};

char *views_folder(const struct views *views, uint32_t job)
{
    return contact_is_private(&views->client.contact) ? string_copy(views->folder)
                                                      : string_format("%s/%u", views->folder, job);
}

enum status views_admit(struct views *views, const char *token, struct error *err)
{
    if (!token_is_well_formed(token))
        return error_set(err, STATUS_FAILED, TOKEN_UNKNOWN);

    JobList *none;
    client_set_token(&views->client, token);
    enum status status = views_list_jobs(views, "running", 0, 0, &none, err);
    message_free(none);
    return status;
}

enum status views_list_jobs(struct views *views, const char *state, uint32_t max_live, uint32_t max_ended,
                            JobList **out, struct error *err)
{
    JobFilter filter = JOB_FILTER__INIT;
    filter.states = (char **)&state;
    filter.n_states = state != NULL;
    filter.wants_counts = state == NULL;
    filter.max_live = max_live;
    filter.max_ended = max_ended;
    return client_list_jobs(&views->client, filter, out, err);
}

static void write_list(const char *name, void *const *messages, size_t count, struct text *out)
{
    text_printf(out, "\"%s\": [", name);
    for (size_t i = 0; i < count; i++) {
        text_printf(out, "%s", i ? ", " : "");
        message_write_json(messages[i], out);
    }
    text_printf(out, "], ");
}

static int latest_end_first(const void *a, const void *b)
{
    double later = (*(JobInfo *const *)b)->ended - (*(JobInfo *const *)a)->ended;
    return (later > 0) - (later < 0);
}

/* Without what only a job's own page shows. */
static void write_jobs(const char *name, JobList *list, struct text *out)
{
    for (size_t i = 0; i < list->n_jobs; i++) {
        JobInfo *job = list->jobs[i];
        for (size_t worker = 0; worker < job->n_workers; worker++)
            MESSAGE_CLEAR(job->workers[worker], phases);
        if (job->failed_case)
            message_set_string(&job->failure->output, string_copy(""));
    }
    write_list(name, (void *const *)list->jobs, list->n_jobs, out);
}

enum status view_cluster(struct views *views, struct text *out, struct error *err)
{
    struct replies nodes;
    JobList *running = NULL, *queued = NULL, *ended = NULL;
    enum status status = client_ask(&views->client, "Nodes", &(JobQuery)JOB_QUERY__INIT, 0, &nodes, err);
    if (status == STATUS_OK) /* in the order of a job's life, so that none is missed */
        status = views_list_jobs(views, "queued", MAX_LIVE_JOBS_SHOWN, 0, &queued, err);
    if (status == STATUS_OK)
        status = views_list_jobs(views, "running", MAX_LIVE_JOBS_SHOWN, 0, &running, err);
    if (status == STATUS_OK)
        status = views_list_jobs(views, NULL, 0, MAX_ENDED_JOBS_SHOWN, &ended, err);

    if (status == STATUS_OK) {
        int64_t count = 0;
        for (size_t i = 0; i < ended->n_counts; i++)
            count += ended->counts[i]->count;
        if (ended->n_jobs > 0)
            qsort(ended->jobs, ended->n_jobs, sizeof *ended->jobs, latest_end_first);

        text_printf(out, "{");
        write_list("nodes", nodes.items, nodes.count, out);
        write_jobs("running", running, out);
        write_jobs("queued", queued, out);
        write_jobs("ended", ended, out);
        text_printf(out, "\"job_count\": %lld}", (long long)count);
    }
    replies_free(&nodes);
    message_free(running);
    message_free(queued);
    message_free(ended);
    return status;
}

/* The least recently used is evicted. */
static struct curve *curve_of(struct views *views, uint32_t job)
{
    struct watched *chosen = views->watched;
    for (struct watched *one = chosen; one < views->watched + VIEWS_MAX_CURVES && chosen->job != job; one++)
        chosen = one->job == job || one->asked < chosen->asked ? one : chosen;
    if (chosen->job != job)
        curve_free(&chosen->curve);
    chosen->job = job;
    chosen->asked = clock_milliseconds();
    return &chosen->curve;
}

/* The one way from a job's number in a request to its folder, so that the scheduler decides which jobs may be
 * read. On success the caller frees *folder, and *info unless `info` is NULL. */
static enum status open_job(struct views *views, uint32_t job, char **folder, void **info, struct error *err)
{
    void *reply;
    enum status status = client_ask_about_job(&views->client, "Status", job, &reply, err);
    if (status != STATUS_OK)
        return status;

    *folder = views_folder(views, job);
    if (info)
        *info = reply;
    else
        message_free(reply);
    return STATUS_OK;
}

enum status view_job(struct views *views, uint32_t job, const struct strings *series, struct text *out,
                     struct error *err)
{
    if (series->count > MAX_SERIES_SENT)
        return error_set(err, STATUS_INVALID, "ask for up to %d series at once", MAX_SERIES_SENT);
    char *folder;
    void *info;
    enum status status = open_job(views, job, &folder, &info, err);
    if (status != STATUS_OK)
        return status;

    struct curve *curve = curve_of(views, job);
    text_printf(out, "{\"is_loading\": %s, \"job\": ", curve_read(curve, folder) ? "false" : "true");
    message_write_json(info, out);
    curve_write_json(curve, series, out);
    text_printf(out, "}");
    message_free(info);
    free(folder);
    return STATUS_OK;
}

enum status view_log(struct views *views, uint32_t job, uint32_t rank, struct text *out, struct error *err)
{
    char *folder;
    enum status status = open_job(views, job, &folder, NULL, err);
    if (status != STATUS_OK)
        return status;

    char *tail = memory_new(LOG_TAIL_BYTES, 1);
    for (int is_stderr = 0; is_stderr < 2; is_stderr++) {
        uint32_t journal = journal_of_rank(rank, is_stderr);
        size_t size = results_size(folder, journal), first = size - size_min(size, LOG_TAIL_BYTES);
        size_t length = results_read(folder, journal, first, tail, LOG_TAIL_BYTES);
        const char *cut = first > 0 ? memchr(tail, '\n', length) : NULL,
                   *start = cut && cut + 1 < tail + length ? cut + 1 : tail;
        text_append(out, start, length - (size_t)(start - tail));
    }
    free(tail);
    free(folder);
    return STATUS_OK;
}

enum status view_differences(struct views *views, const uint32_t *jobs, size_t count, struct text *out,
                             struct error *err)
{
    if (count > DIFFERENCES_MAX_JOBS)
        return error_set(err, STATUS_INVALID, "compare up to %d jobs at once", DIFFERENCES_MAX_JOBS);

    struct strings folders = {0};
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < count; i++) {
        char *folder;
        status = open_job(views, jobs[i], &folder, NULL, err);
        if (status == STATUS_OK)
            strings_add(&folders, folder);
    }
    if (status == STATUS_OK)
        differences_write_json(&folders, out);
    strings_free(&folders);
    return status;
}
