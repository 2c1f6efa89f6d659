#include "scheduler/service/retention.h"

#include "base/file.h"
#include "rpc/proto/message.h"
#include "scheduler/dispatch/info.h"

#include <stdlib.h>

enum { MAX_ENDED_JOBS = 10000 }; /* and as many actors */

/* A job's folder is removed before its row. On a full disk the database needs that space, and a crash in
 * between leaves a job that can be removed again. */
static enum status remove_folder(const char *folder, struct error *err)
{
    path_remove(folder);
    return path_exists(folder) ? error_set(err, STATUS_FAILED, "could not remove all of %s", folder)
                               : STATUS_OK;
}

/* The sweep */

struct ended_job {
    uint32_t id;
    double ended;
    bool is_actor, is_removed;
};

struct sweep {
    struct scheduler *scheduler;
    struct strings used_uploads;
    struct ended_job *jobs; /* all that have ended, and then only the candidates for removal */
    size_t count, next;
    enum status status;
    struct error err;
};

static enum status note_ended(void *context, int64_t id, const ProtobufCBinaryData blobs[2],
                              struct error *err)
{
    (void)err;
    struct sweep *sweep = context;
    JobUpdate *update = message_unpack(&job_update__descriptor, blobs[0]);
    if (update && update->info)
        *APPEND(sweep->jobs, sweep->count) =
            (struct ended_job){(uint32_t)id, update->info->ended, .is_actor = info_is_of_actor(update->info)};
    message_free(update);
    return STATUS_OK;
}

static int latest_first(const void *a, const void *b)
{
    const struct ended_job *left = a, *right = b;
    return left->ended != right->ended ? (left->ended < right->ended ? 1 : -1)
           : left->id < right->id      ? 1
                                       : -1;
}

/* Actors are counted apart, so that no number of them pushes a job out of the history. */
static void find_candidates(struct sweep *sweep)
{
    sweep->status =
        store_read_ended_jobs(sweep->scheduler->store, 0, UINT32_MAX, note_ended, sweep, &sweep->err);
    if (sweep->count > 0)
        qsort(sweep->jobs, sweep->count, sizeof *sweep->jobs, latest_first);

    size_t seen[2] = {0}, candidates = 0;
    for (size_t i = 0; i < sweep->count; i++)
        if (++seen[sweep->jobs[i].is_actor] > MAX_ENDED_JOBS &&
            !job_find(sweep->scheduler, sweep->jobs[i].id))
            sweep->jobs[candidates++] = sweep->jobs[i];
    sweep->count = candidates;
}

static enum status remove_rows(const struct sweep *sweep, struct error *err)
{
    struct store *store = sweep->scheduler->store;
    enum status status = store_begin(store, err);
    for (size_t i = 0; status == STATUS_OK && i < sweep->count; i++)
        if (sweep->jobs[i].is_removed)
            status = store_remove_job(store, sweep->jobs[i].id, err);
    return store_commit(store, status, err);
}

static void finish_sweep(struct sweep *sweep)
{
    struct scheduler *scheduler = sweep->scheduler;
    if (sweep->status != STATUS_OK)
        scheduler_log(scheduler, "%s", sweep->err.message);
    if (remove_rows(sweep, &sweep->err) != STATUS_OK)
        scheduler_log(scheduler, "%s", sweep->err.message);
    char *warning = scheduler_disk_warning(scheduler);
    if (warning)
        scheduler_log(scheduler, "%s", warning);
    free(warning);

    scheduler->is_sweeping = false;
    strings_free(&sweep->used_uploads);
    free(sweep->jobs);
    free(sweep);
}

/* I/O thread. */
static void remove_if_unwanted(void *context)
{
    struct sweep *sweep = context;
    struct ended_job *job = &sweep->jobs[sweep->next++];
    char *folder = scheduler_job_folder(sweep->scheduler, job->id);
    if (results_are_fetched(folder) || (job->is_actor && !folder_holds(folder, OUTPUT_FILES))) {
        sweep->status = remove_folder(folder, &sweep->err);
        job->is_removed = sweep->status == STATUS_OK;
    }
    free(folder);
}

static void sweep_next_job(void *context)
{
    struct sweep *sweep = context;
    if (sweep->status == STATUS_OK && sweep->next < sweep->count && !sweep->scheduler->is_closing)
        io_queue_run(&sweep->scheduler->io, sweep->jobs[sweep->next].id, IO_IN_ORDER, remove_if_unwanted,
                     sweep_next_job, sweep);
    else
        finish_sweep(sweep);
}

/* I/O thread. */
static void sweep_uploads(void *context)
{
    const struct sweep *sweep = context;
    for (size_t i = 0; i < sweep->used_uploads.count; i++)
        blob_touch(sweep->scheduler->uploads, sweep->used_uploads.items[i]);
    blobs_sweep(sweep->scheduler->uploads);
}

void retention_sweep(struct scheduler *scheduler)
{
    if (scheduler->is_sweeping)
        return;
    scheduler->is_sweeping = true;

    struct sweep *sweep = memory_new(1, sizeof *sweep);
    sweep->scheduler = scheduler;
    for (size_t id = 0; id < scheduler->job_capacity; id++) {
        const Submission *submission = scheduler->jobs[id] ? scheduler->jobs[id]->submission : NULL;
        for (size_t i = 0; submission && i < submission->n_files; i++)
            if (submission->files[i]->kind == FILE_KIND__REGULAR)
                strings_add(&sweep->used_uploads, string_copy(submission->files[i]->sha256));
    }
    find_candidates(sweep);
    io_pool_run(scheduler->io.pool, sweep_uploads, sweep_next_job, sweep);
}

/* MarkFetched and Remove */

static enum status check_ended(struct scheduler *scheduler, uint32_t id, struct error *err)
{
    JobUpdate *update;
    enum status status = job_look_up(scheduler, id, &update, err);
    message_free(update);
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

struct removal {
    struct scheduler *scheduler;
    struct stream *stream; /* paused until the answer */
    uint32_t job;
    enum status status;
    struct error err;
};

/* I/O thread. */
static void remove_results(void *context)
{
    struct removal *removal = context;
    char *folder = scheduler_job_folder(removal->scheduler, removal->job);
    removal->status = remove_folder(folder, &removal->err);
    free(folder);
}

static void finish_removal(void *context)
{
    struct removal *removal = context;
    if (removal->status == STATUS_OK)
        removal->status = store_remove_job(removal->scheduler->store, removal->job, &removal->err);
    if (removal->status == STATUS_OK)
        stream_send(removal->stream, &(Receipt)RECEIPT__INIT);
    call_finish(removal->stream, removal->status, &removal->err);
    free(removal);
}

static enum status remove_job(struct scheduler *scheduler, const void *request, struct stream *stream,
                              struct error *err)
{
    uint32_t id = ((const JobQuery *)request)->job;
    enum status status = check_ended(scheduler, id, err);
    if (status != STATUS_OK)
        return status;

    struct removal *removal = memory_new(1, sizeof *removal);
    *removal = (struct removal){scheduler, stream, .job = id};
    stream_pause(stream);
    io_queue_run(&scheduler->io, id, IO_IN_ORDER, remove_results, finish_removal, removal);
    return STATUS_OK;
}

const struct unary unary_mark_fetched = {mark_fetched}, unary_remove = {remove_job};
