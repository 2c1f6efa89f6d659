#include "scheduler/service/transfers.h"

#include "base/file.h"
#include "rpc/files/entry.h"
#include "rpc/proto/message.h"
#include "scheduler/dispatch/info.h"
#include "scheduler/dispatch/journals.h"

#include <stdlib.h>
#include <string.h>

struct inflow {
    struct scheduler *scheduler;
    struct stream *stream;
    bool is_over;
    struct file_receiver receiver;

    /* ReturnFiles. */
    FileOrigin *origin;
    char *results, *staging;
    bool has_refused;
};

static void finish(struct inflow *inflow, enum status status, struct error *err)
{
    if (status != STATUS_OK)
        scheduler_add_disk_warning(inflow->scheduler, err);
    inflow->is_over = true;
    receiver_free(&inflow->receiver);
    stream_finish(inflow->stream, status, status == STATUS_OK ? "" : err->message);
}

/* Upload */

static enum status store_uploads(struct inflow *inflow, struct error *err)
{
    const struct file_receiver *receiver = &inflow->receiver;
    enum status status = receiver_sync(receiver, err);
    for (size_t i = 0; status == STATUS_OK && i < receiver->count; i++)
        status = blob_store(receiver->parent, receiver->files[i].entry->sha256, receiver->files[i].path, err);
    receiver_clear(&inflow->receiver);
    return status == STATUS_OK ? folder_sync(receiver->parent, err) : status;
}

static void take_uploads(void *context, const void *message)
{
    struct inflow *inflow = context;
    const FileBatch *batch = message;
    struct error err;
    enum status status = STATUS_OK;
    for (size_t i = 0; i < batch->n_pieces; i++)
        if (batch->pieces[i]->offset > BLOBS_MOST_BYTES)
            status = error_set(&err, STATUS_INVALID, "an upload has at most %s",
                               phrase_bytes(BLOBS_MOST_BYTES).string);
    if (status == STATUS_OK)
        status = receiver_take(&inflow->receiver, batch, &err);
    if (status == STATUS_OK && receiver_is_full(&inflow->receiver))
        status = store_uploads(inflow, &err);
    if (status != STATUS_OK)
        finish(inflow, status, &err);
}

/* A call that broke comes here too, and what did arrive whole need not travel again. */
static void end_uploads(void *context)
{
    struct inflow *inflow = context;
    struct error err;
    if (!inflow->is_over)
        finish(inflow, store_uploads(inflow, &err), &err);
}

/* ReturnFiles */

static void refuse_file(void *context, const char *name, const char *why)
{
    struct inflow *inflow = context;
    struct error err;
    error_format(&err, "the scheduler could not %s", why);
    scheduler_add_disk_warning(inflow->scheduler, &err);
    FileRefusal refusal = FILE_REFUSAL__INIT;
    refusal.name = (char *)name;
    refusal.why = err.message;
    stream_send(inflow->stream, &refusal);
    inflow->has_refused = true;
}

static enum status begin_return(struct inflow *inflow, const FileOrigin *origin, struct error *err)
{
    if (!origin)
        return error_set(err, STATUS_INVALID, "the files have no origin");

    JobNews *news;
    enum status status = job_look_up(inflow->scheduler, origin->job, &news, err);
    message_free(news);
    if (status != STATUS_OK)
        return status;

    inflow->origin = message_copy(origin);
    inflow->results = scheduler_job_folder(inflow->scheduler, origin->job);
    inflow->receiver.parent = inflow->staging = path_join(inflow->results, OUTPUT_PRIVATE);
    inflow->receiver.refuse = refuse_file;
    return STATUS_OK;
}

/* This is the fence: a node that was given up for lost may write on, but replaces nothing. What a node has
 * kept counts until the job starts again. */
static bool is_current(const struct scheduler *scheduler, const FileOrigin *origin)
{
    const struct core_job *job = core_job(&scheduler->core, origin->job);
    if (!job || origin->is_unjudged)
        return false;
    if (origin->is_leftover && job->demand.kind == KIND_COMMAND)
        return origin->attempt + job->world_size == job->next_worker;

    for (size_t i = 0; i < job->worker_count; i++)
        if (worker_attempt(job->workers[i]) == origin->attempt &&
            strcmp(scheduler->core.nodes[job->workers[i]->node].name, origin->node) == 0)
            return !origin->is_leftover;
    return false;
}

static enum status commit_to_live_job(struct inflow *inflow, struct job *job, struct error *err)
{
    struct scheduler *scheduler = inflow->scheduler;
    bool had_conflict = job->files.first_conflict != NULL;
    enum status status = job_files_commit(&job->files, inflow->origin, is_current(scheduler, inflow->origin),
                                          &inflow->receiver, err);
    if (job->files.first_conflict && !had_conflict) {
        char *what =
            string_format("and another node both wrote %s; the lowest rank's copy is in " OUTPUT_FILES
                          "/, and the others are in " OUTPUT_NODE_FILES "/",
                          phrase_quoted(job->files.first_conflict).string);
        job_note(scheduler, job, inflow->origin->rank, what);
        free(what);
    }
    return status;
}

static enum status commit_to_ended_job(struct inflow *inflow, struct error *err)
{
    struct job_files files = {.results = inflow->results};
    const FileOrigin *origin = inflow->origin;
    bool is_last_word =
        origin->is_leftover && !origin->is_unjudged && !job_files_have_later(&files, origin->attempt);
    enum status status = results_exist(inflow->results)
                             ? job_files_commit(&files, origin, is_last_word, &inflow->receiver, err)
                             : error_set(err, STATUS_FAILED, "job %u has been removed", inflow->origin->job);
    if (status == STATUS_OK)
        status = job_files_finish(&files, NULL, 0, err);
    if (status == STATUS_OK)
        status = results_set_fetched(inflow->results, false, err);
    job_files_free(&files);
    return status;
}

/* What was removed may have been the older copy of what was refused. */
static bool must_wait(const struct inflow *inflow, const FileEntry *entry, int64_t missing_since)
{
    if (entry->kind == FILE_KIND__REMOVED)
        return inflow->has_refused;
    return entry->kind != FILE_KIND__FOLDER &&
           may_name_missing_file(entry->bytes, entry->modified, missing_since);
}

static enum status commit_return(struct inflow *inflow, int64_t missing_since, struct error *err)
{
    struct file_receiver *receiver = &inflow->receiver;
    size_t kept = 0;
    for (size_t i = 0; i < receiver->count; i++) {
        if (must_wait(inflow, receiver->files[i].entry, missing_since))
            staged_file_free(&receiver->files[i]);
        else
            receiver->files[kept++] = receiver->files[i];
    }
    receiver->count = kept;

    struct job *job = job_find(inflow->scheduler, inflow->origin->job);
    return job ? commit_to_live_job(inflow, job, err) : commit_to_ended_job(inflow, err);
}

static void take_returned(void *context, const void *message)
{
    struct inflow *inflow = context;
    const FileBatch *batch = message;
    struct error err;
    enum status status = inflow->origin ? STATUS_OK : begin_return(inflow, batch->origin, &err);
    if (status == STATUS_OK)
        status = receiver_take(&inflow->receiver, batch, &err);
    if (status != STATUS_OK || batch->is_last)
        finish(inflow, status == STATUS_OK ? commit_return(inflow, batch->missing_since, &err) : status,
               &err);
}

static void drop_unfinished_return(void *context)
{
    struct inflow *inflow = context;
    if (!inflow->is_over)
        finish(inflow, STATUS_INVALID, &(struct error){"the files broke off"});
}

static void forget(void *context, enum status status, const char *why)
{
    (void)status, (void)why;
    struct inflow *inflow = context;
    receiver_free(&inflow->receiver);
    message_free(inflow->origin);
    free(inflow->results);
    free(inflow->staging);
    free(inflow);
}

static void accept_inflow(struct scheduler *scheduler, struct stream *stream, struct stream_handler handler)
{
    struct inflow *inflow = memory_new(1, sizeof *inflow);
    *inflow = (struct inflow){scheduler, stream,
                              .receiver = {scheduler->uploads, .spares_room = true, .context = inflow}};
    handler.closed = forget;
    stream_handle(stream, &handler, inflow);
    if (scheduler->private_results)
        finish(inflow, STATUS_INVALID, &(struct error){"`troupe run` takes no files"});
}

void accept_upload(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    accept_inflow(context, stream, (struct stream_handler){take_uploads, .exhausted = end_uploads});
}

void accept_return(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    accept_inflow(context, stream,
                  (struct stream_handler){take_returned, .exhausted = drop_unfinished_return});
}
