#include "scheduler/service/retention.h"

#include "base/file.h"
#include "rpc/proto/message.h"
#include "scheduler/dispatch/info.h"

#include <stdlib.h>

enum { MOST_ENDED_JOBS = 10000 };

/* The folder goes first: on a full disk the database needs that room, and a crash between leaves a job that
 * can be removed again. */
static enum status remove_ended(struct scheduler *scheduler, uint32_t id, struct error *err)
{
    char *folder = scheduler_job_folder(scheduler, id);
    path_remove(folder);
    enum status status = path_exists(folder)
                             ? error_set(err, STATUS_FAILED, "could not remove all of %s", folder)
                             : store_remove_job(scheduler->store, id, err);
    free(folder);
    return status;
}

struct ended_job {
    uint32_t id;
    double ended;
};

/* Actors are counted apart, so that no number of them pushes a job out. */
struct history {
    struct ended_job *jobs[2];
    size_t counts[2];
};

static enum status note_ended(void *context, int64_t id, const ProtobufCBinaryData blobs[2],
                              struct error *err)
{
    (void)err;
    struct history *history = context;
    JobNews *news = message_unpack(&job_news__descriptor, blobs[0]);
    if (news && news->info) {
        bool is_actor = info_is_of_actor(news->info);
        *APPEND(history->jobs[is_actor], history->counts[is_actor]) =
            (struct ended_job){(uint32_t)id, news->info->ended};
    }
    message_free(news);
    return STATUS_OK;
}

static int latest_first(const void *a, const void *b)
{
    const struct ended_job *left = a, *right = b;
    return left->ended != right->ended ? (left->ended < right->ended ? 1 : -1)
           : left->id < right->id      ? 1
                                       : -1;
}

static bool may_forget(const struct scheduler *scheduler, uint32_t id, bool is_actor)
{
    char *folder = scheduler_job_folder(scheduler, id);
    bool is_spare = results_are_fetched(folder) || (is_actor && !folder_holds(folder, OUTPUT_FILES));
    free(folder);
    return is_spare;
}

static enum status forget_old_jobs(struct scheduler *scheduler, struct error *err)
{
    struct history history = {0};
    enum status status = store_read_ended_jobs(scheduler->store, 0, UINT32_MAX, note_ended, &history, err);
    if (status == STATUS_OK)
        status = store_begin(scheduler->store, err);
    for (size_t kind = 0; kind < COUNT_OF(history.jobs); kind++) {
        struct ended_job *jobs = history.jobs[kind];
        if (jobs)
            qsort(jobs, history.counts[kind], sizeof *jobs, latest_first);
        for (size_t i = MOST_ENDED_JOBS; jobs && status == STATUS_OK && i < history.counts[kind]; i++)
            if (may_forget(scheduler, jobs[i].id, kind))
                status = remove_ended(scheduler, jobs[i].id, err);
        free(jobs);
    }
    return store_commit(scheduler->store, status, err);
}

void retention_sweep(struct scheduler *scheduler)
{
    for (size_t id = 0; id < scheduler->job_capacity; id++)
        for (size_t i = 0; scheduler->jobs[id] && i < scheduler->jobs[id]->submission->n_files; i++)
            if (scheduler->jobs[id]->submission->files[i]->kind == FILE_KIND__REGULAR)
                blob_touch(scheduler->uploads, scheduler->jobs[id]->submission->files[i]->sha256);
    blobs_sweep(scheduler->uploads);

    struct error err;
    if (forget_old_jobs(scheduler, &err) != STATUS_OK)
        scheduler_log(scheduler, "%s", err.message);
    char *warning = scheduler_disk_warning(scheduler);
    if (warning)
        scheduler_log(scheduler, "%s", warning);
    free(warning);
}

static enum status check_ended(struct scheduler *scheduler, uint32_t id, struct error *err)
{
    JobNews *news;
    enum status status = job_look_up(scheduler, id, &news, err);
    message_free(news);
    return status == STATUS_OK && job_find(scheduler, id)
               ? error_set(err, STATUS_FAILED, "job %u has not ended; `troupe cancel` stops it", id)
               : status;
}

static enum status mark_fetched(struct scheduler *scheduler, const void *request, struct stream *stream,
                                struct error *err)
{
    uint32_t id = ((const JobQuery *)request)->job;
    char *folder = scheduler_job_folder(scheduler, id);
    enum status status = check_ended(scheduler, id, err);
    if (status == STATUS_OK)
        status = results_set_fetched(folder, true, err);
    if (status == STATUS_OK)
        stream_send(stream, &(Receipt)RECEIPT__INIT);
    free(folder);
    return status;
}

static enum status remove_job(struct scheduler *scheduler, const void *request, struct stream *stream,
                              struct error *err)
{
    uint32_t id = ((const JobQuery *)request)->job;
    enum status status = check_ended(scheduler, id, err);
    if (status == STATUS_OK)
        status = remove_ended(scheduler, id, err);
    if (status == STATUS_OK)
        stream_send(stream, &(Receipt)RECEIPT__INIT);
    return status;
}

const struct unary unary_mark_fetched = {mark_fetched}, unary_remove = {remove_job};
