#include "scheduler/service/returns.h"

#include "base/file.h"
#include "rpc/files/entry.h"
#include "rpc/proto/message.h"
#include "scheduler/dispatch/info.h"
#include "scheduler/dispatch/journals.h"
#include "scheduler/service/transfer.h"

#include <stdlib.h>
#include <string.h>

struct return_call {
    struct transfer transfer; /* first, since it is the handler's context */
    FileOrigin *origin;
    char *results, *staging;

    /* The files of the latest batch that could not be written, and why. */
    struct strings refused, reasons;
    bool has_refused; /* in any batch */

    /* Of the commit. */
    struct job *job; /* NULL if it had ended when the last batch came */
    bool is_current;
    const char *conflict; /* set if this commit found the job's first */
};

/* Committing */

/* This is the fence. A node that was declared lost may write on, but its files replace nothing. Files that an
 * agent finds when it starts count until the job starts again. */
static bool is_current(const struct scheduler *scheduler, const FileOrigin *origin)
{
    const struct core_job *job = core_job(&scheduler->core, origin->job);
    if (!job || origin->is_unclassified)
        return false;
    if (origin->is_from_kept_dir && job->demand.kind == KIND_COMMAND)
        return origin->attempt + job->world_size == job->next_worker;

    for (size_t i = 0; i < job->worker_count; i++)
        if (worker_attempt(job->workers[i]) == origin->attempt &&
            strcmp(scheduler->core.nodes[job->workers[i]->node].name, origin->node) == 0)
            return !origin->is_from_kept_dir;
    return false;
}

/* Programs change their ranks, and the node that has the main one now must win over the one that had it. */
static uint32_t rank_of_node(const struct scheduler *scheduler, const struct core_job *job, const char *node)
{
    uint32_t rank = 0;
    while (rank < job->former_node_count &&
           strcmp(scheduler->core.nodes[job->former_nodes[rank]].name, node) != 0)
        rank++;
    return rank;
}

static enum status commit_to_live_job(struct return_call *call, struct error *err)
{
    struct job_files *files = &call->job->files;
    bool had_conflict = files->first_conflict != NULL;
    enum status status =
        job_files_commit(files, call->origin, call->is_current, &call->transfer.receiver, err);
    call->conflict = had_conflict ? NULL : files->first_conflict;
    return status;
}

static enum status commit_to_ended_job(struct return_call *call, struct error *err)
{
    struct job_files files = {.results = call->results};
    const FileOrigin *origin = call->origin;
    bool is_latest = origin->is_from_kept_dir && !origin->is_unclassified &&
                     !job_files_have_later(&files, origin->attempt);
    enum status status = results_exist(call->results)
                             ? job_files_commit(&files, origin, is_latest, &call->transfer.receiver, err)
                             : error_set(err, STATUS_FAILED, "job %u has been removed", call->origin->job);
    if (status == STATUS_OK)
        status = job_files_finish(&files, NULL, 0, err);
    if (status == STATUS_OK)
        status = results_set_fetched(call->results, false, err);
    job_files_free(&files);
    return status;
}

/* A file that was removed may have been the older copy of one that was refused. */
static bool is_held_back(const struct return_call *call, const FileEntry *entry)
{
    if (entry->kind == FILE_KIND__REMOVED)
        return call->has_refused;
    return entry->kind != FILE_KIND__FOLDER &&
           may_name_missing_file(entry->bytes, entry->modified, call->transfer.batch->missing_since);
}

/* I/O thread. */
static void commit(void *context)
{
    struct return_call *call = context;
    struct file_receiver *receiver = &call->transfer.receiver;
    size_t kept = 0;
    for (size_t i = 0; i < receiver->count; i++) {
        if (is_held_back(call, receiver->files[i].entry))
            staged_file_free(&receiver->files[i]);
        else
            receiver->files[kept++] = receiver->files[i];
    }
    receiver->count = kept;

    struct error *err = &call->transfer.err;
    call->transfer.status = call->job ? commit_to_live_job(call, err) : commit_to_ended_job(call, err);
    receiver_free(receiver);
}

static void committed(void *context)
{
    struct return_call *call = context;
    if (call->conflict) {
        char *what =
            string_format("and another node both wrote %s; the lowest rank's copy is in " OUTPUT_FILES
                          "/, and the others are in " OUTPUT_NODE_FILES "/",
                          format_quoted(call->conflict).string);
        job_note(call->transfer.scheduler, call->job, call->origin->rank, what);
        free(what);
    }
    transfer_finish(&call->transfer);
}

/* If the job has not ended yet, its finalization will be queued behind this, and so it stays until then. */
static void enqueue_commit(struct return_call *call)
{
    struct scheduler *scheduler = call->transfer.scheduler;
    const struct core_job *placed = core_job(&scheduler->core, call->origin->job);
    call->job = placed && !job_has_ended(placed) ? job_find(scheduler, placed->id) : NULL;
    call->is_current = is_current(scheduler, call->origin);
    if (placed && placed->demand.has_programs)
        call->origin->rank = rank_of_node(scheduler, placed, call->origin->node);
    io_queue_run(&scheduler->io, call->origin->job, IO_IN_ORDER, commit, committed, call);
}

/* Staging */

/* I/O thread. */
static void note_refusal(void *context, const char *name, const char *why)
{
    struct return_call *call = context;
    strings_add(&call->refused, string_copy(name));
    strings_add(&call->reasons, string_copy(why));
    call->has_refused = true;
}

static void send_refusals(struct return_call *call)
{
    for (size_t i = 0; i < call->refused.count; i++) {
        struct error err;
        error_format(&err, "the scheduler could not %s", call->reasons.items[i]);
        scheduler_add_disk_warning(call->transfer.scheduler, &err);
        FileRefusal refusal = FILE_REFUSAL__INIT;
        refusal.name = call->refused.items[i];
        refusal.why = err.message;
        stream_send(call->transfer.stream, &refusal);
    }
    strings_free(&call->refused);
    strings_free(&call->reasons);
}

/* I/O thread. */
static void stage_batch(void *context)
{
    struct transfer *transfer = context;
    transfer->status = receiver_take(&transfer->receiver, transfer->batch, &transfer->err);
    if (transfer->status != STATUS_OK)
        receiver_free(&transfer->receiver);
}

static void batch_staged(void *context)
{
    struct return_call *call = context;
    send_refusals(call);
    if (call->transfer.status != STATUS_OK)
        transfer_finish(&call->transfer);
    else if (call->transfer.batch->is_last)
        enqueue_commit(call);
    else
        stream_resume(call->transfer.stream);
}

static enum status take_origin(struct return_call *call, const FileOrigin *origin, struct error *err)
{
    if (!origin)
        return error_set(err, STATUS_INVALID, "the files have no origin");

    JobUpdate *update;
    enum status status = job_look_up(call->transfer.scheduler, origin->job, &update, err);
    message_free(update);
    if (status != STATUS_OK)
        return status;

    call->origin = message_copy(origin);
    call->results = scheduler_job_folder(call->transfer.scheduler, origin->job);
    call->transfer.receiver.parent = call->staging = path_join(call->results, OUTPUT_PRIVATE);
    call->transfer.receiver.refuse = note_refusal;
    return STATUS_OK;
}

static void take_batch(void *context, const void *message)
{
    struct return_call *call = context;
    struct transfer *transfer = &call->transfer;
    if (!call->origin)
        transfer->status = take_origin(call, ((const FileBatch *)message)->origin, &transfer->err);
    if (!call->origin) {
        transfer_finish(transfer);
        return;
    }

    transfer_hold_batch(transfer);
    io_queue_run(&transfer->scheduler->io, call->origin->job, IO_INTERLEAVED, stage_batch, batch_staged,
                 call);
}

/* I/O thread. */
static void discard_staged(void *context)
{
    receiver_free(&((struct transfer *)context)->receiver);
}

static void take_end(void *context)
{
    struct return_call *call = context;
    struct transfer *transfer = &call->transfer;
    if (transfer->is_over)
        return;

    transfer->status = error_set(&transfer->err, STATUS_INVALID, "the files broke off");
    stream_pause(transfer->stream);
    io_queue_run(&transfer->scheduler->io, call->origin ? call->origin->job : 0, IO_INTERLEAVED,
                 discard_staged, transfer_finish, transfer);
}

static void forget(void *context, enum status status, const char *why)
{
    (void)status, (void)why;
    struct return_call *call = context;
    transfer_free(&call->transfer);
    message_free(call->origin);
    free(call->results);
    free(call->staging);
    free(call);
}

void accept_return(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    struct return_call *call = memory_new(1, sizeof *call);
    transfer_accept(&call->transfer, context, stream,
                    &(struct stream_handler){take_batch, take_end, .closed = forget});
}
