#include "scheduler/dashboard/views.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/numbers.h"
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

enum status views_list(struct views *views, struct replies *nodes, struct replies *jobs, struct error *err)
{
    *jobs = (struct replies){0};
    enum status status = client_ask(&views->client, "Nodes", &(JobQuery)JOB_QUERY__INIT, 0, nodes, err);
    return status == STATUS_OK ? client_ask(&views->client, "Jobs", &(JobQuery)JOB_QUERY__INIT, 0, jobs, err)
                               : status;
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

static int by_interest(const void *a, const void *b)
{
    const JobInfo *left = *(JobInfo *const *)a, *right = *(JobInfo *const *)b;
    int ranks[] = {left->end_case ? 2 : left->n_workers == 0, right->end_case ? 2 : right->n_workers == 0};
    if (ranks[0] != ranks[1])
        return ranks[0] - ranks[1];
    double later = left->end_case ? right->ended - left->ended : left->submitted - right->submitted;
    return (later > 0) - (later < 0);
}

enum status view_cluster(struct views *views, struct text *out, struct error *err)
{
    struct replies nodes, jobs;
    enum status status = views_list(views, &nodes, &jobs, err);
    if (jobs.count > 0)
        qsort(jobs.items, jobs.count, sizeof *jobs.items, by_interest);
    size_t live = 0;
    for (size_t i = 0; i < jobs.count; i++) {
        JobInfo *job = jobs.items[i];
        live += !job->end_case;
        for (size_t worker = 0; worker < job->n_workers; worker++)
            MESSAGE_CLEAR(job->workers[worker], phases);
    }

    text_printf(out, "{");
    write_list("nodes", nodes.items, nodes.count, out);
    write_list("live", jobs.items, size_min(live, MAX_LIVE_JOBS_SHOWN), out);
    write_list("ended", live < jobs.count ? jobs.items + live : NULL,
               size_min(jobs.count - live, MAX_ENDED_JOBS_SHOWN), out);
    text_printf(out, "\"job_count\": %zu}", jobs.count);
    replies_free(&nodes);
    replies_free(&jobs);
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
    if (job == 0) /* which would ask about all jobs */
        return error_set(err, STATUS_FAILED, "there is no job 0");
    void *reply;
    enum status status = client_ask_about_job(&views->client, "Jobs", job, &reply, err);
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
