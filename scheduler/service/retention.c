#include "scheduler/service/retention.h"

#include "base/file.h"
#include "base/memory.h"
#include "scheduler/driver/decide.h"
#include "scheduler/service/access.h"
#include "scheduler/storage/history.h"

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
    bool is_actor, is_removed;
};

struct sweep {
    struct scheduler *scheduler;
    struct strings upload_folders, *used_uploads; /* by owner */
    struct ended_job *jobs;                       /* the candidates for removal */
    size_t count, next;
    bool finds_actors;
    enum status status;
    struct error err;
};

static enum status note_candidate(void *context, int64_t id, const ProtobufCBinaryData blobs[2],
                                  struct error *err)
{
    (void)blobs, (void)err;
    struct sweep *sweep = context;
    if (!job_find(sweep->scheduler, (uint32_t)id))
        *APPEND(sweep->jobs, sweep->count) =
            (struct ended_job){(uint32_t)id, .is_actor = sweep->finds_actors};
    return STATUS_OK;
}

/* Actors are counted apart, so that no number of them pushes a job out of the history. */
static void find_candidates(struct sweep *sweep)
{
    for (int pass = 0; sweep->status == STATUS_OK && pass < 2; pass++) {
        sweep->finds_actors = pass;
        sweep->status = history_read_oldest(sweep->scheduler->store, sweep->finds_actors, MAX_ENDED_JOBS,
                                            note_candidate, sweep, &sweep->err);
    }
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
    for (size_t owner = 0; owner < sweep->upload_folders.count; owner++)
        strings_free(&sweep->used_uploads[owner]);
    strings_free(&sweep->upload_folders);
    free(sweep->used_uploads);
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
    for (size_t owner = 0; owner < sweep->upload_folders.count; owner++) {
        for (size_t i = 0; i < sweep->used_uploads[owner].count; i++)
            blob_touch(sweep->upload_folders.items[owner], sweep->used_uploads[owner].items[i]);
        blobs_sweep(sweep->upload_folders.items[owner]);
    }
}

void retention_sweep(struct scheduler *scheduler)
{
    if (scheduler->is_sweeping)
        return;
    scheduler->is_sweeping = true;

    struct sweep *sweep = memory_new(1, sizeof *sweep);
    sweep->scheduler = scheduler;
    sweep->used_uploads = memory_new(scheduler->owner_count, sizeof *sweep->used_uploads);
    for (size_t i = 0; i < scheduler->owner_count; i++)
        strings_add(&sweep->upload_folders, scheduler_uploads_of(scheduler, scheduler->owners[i]->name));
    for (size_t id = 0; id < scheduler->job_capacity; id++) {
        const struct job *job = scheduler->jobs[id];
        for (size_t i = 0; job && i < job->submission->n_files; i++)
            if (job->submission->files[i]->kind == FILE_KIND__REGULAR)
                strings_add(&sweep->used_uploads[job->owner], string_copy(job->submission->files[i]->sha256));
    }
    find_candidates(sweep);
    io_pool_run(scheduler->io.pool, sweep_uploads, sweep_next_job, sweep);
}

/* MarkFetched and Remove */

static enum status check_ended(struct scheduler *scheduler, const struct stream *stream, uint32_t id,
                               struct error *err)
{
    enum status status = call_look_up_job(scheduler, stream, id, NULL, err);
    return status == STATUS_OK && job_find(scheduler, id)
               ? error_set(err, STATUS_FAILED, "job %u has not ended; `troupe cancel` stops it", id)
               : status;
}

static enum status mark_fetched(struct scheduler *scheduler, const void *request, struct stream *stream,
                                struct error *err)
{
    uint32_t id = ((const JobQuery *)request)->job;
    char *folder = scheduler_job_folder(scheduler, id);
    enum status status = check_ended(scheduler, stream, id, err);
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
    enum status status = check_ended(scheduler, stream, id, err);
    if (status != STATUS_OK)
        return status;

    scheduler_catch_up(scheduler); /* the jobs that wait for it must know how it ended */
    struct removal *removal = memory_new(1, sizeof *removal);
    *removal = (struct removal){scheduler, stream, .job = id};
    stream_pause(stream);
    io_queue_run(&scheduler->io, id, IO_IN_ORDER, remove_results, finish_removal, removal);
    return STATUS_OK;
}

const struct unary unary_mark_fetched = {mark_fetched}, unary_remove = {remove_job};
