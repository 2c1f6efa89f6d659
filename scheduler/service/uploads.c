#include "scheduler/service/uploads.h"

#include "base/file.h"
#include "base/memory.h"
#include "scheduler/service/access.h"
#include "scheduler/service/transfer.h"

#include <stdlib.h>

struct upload {
    struct transfer transfer; /* first, since it is the handler's context */
    char *folder;
};

static enum status store_staged(struct file_receiver *receiver, struct error *err)
{
    enum status status = receiver_sync(receiver, err);
    for (size_t i = 0; status == STATUS_OK && i < receiver->count; i++)
        status = blob_store(receiver->parent, receiver->files[i].entry->sha256, receiver->files[i].path, err);
    receiver_clear(receiver);
    return status == STATUS_OK && path_exists(receiver->parent) ? folder_sync(receiver->parent, err) : status;
}

static enum status check_size(const FileBatch *batch, struct error *err)
{
    for (size_t i = 0; i < batch->n_pieces; i++)
        if (batch->pieces[i]->offset > BLOBS_MAX_BYTES)
            return error_set(err, STATUS_INVALID, "an upload has at most %s",
                             format_bytes(BLOBS_MAX_BYTES).string);
    return STATUS_OK;
}

/* I/O thread. */
static void write_batch(void *context)
{
    struct transfer *upload = context;
    upload->status = check_size(upload->batch, &upload->err);
    if (upload->status == STATUS_OK)
        upload->status = receiver_take(&upload->receiver, upload->batch, &upload->err);
    if (upload->status == STATUS_OK && receiver_is_full(&upload->receiver))
        upload->status = store_staged(&upload->receiver, &upload->err);
    if (upload->status != STATUS_OK)
        receiver_free(&upload->receiver);
}

static void batch_written(void *context)
{
    struct transfer *upload = context;
    if (upload->status == STATUS_OK)
        stream_resume(upload->stream);
    else
        transfer_finish(upload);
}

static void take_batch(void *context, const void *message)
{
    (void)message;
    struct transfer *upload = context;
    transfer_hold_batch(upload);
    io_pool_run(upload->scheduler->io.pool, write_batch, batch_written, upload);
}

/* I/O thread. */
static void store_the_rest(void *context)
{
    struct transfer *upload = context;
    upload->status = store_staged(&upload->receiver, &upload->err);
    receiver_free(&upload->receiver);
}

/* A call that broke comes here too, so the files that arrived whole need not be sent again. */
static void take_end(void *context)
{
    struct transfer *upload = context;
    if (upload->is_over)
        return;
    stream_pause(upload->stream);
    io_pool_run(upload->scheduler->io.pool, store_the_rest, transfer_finish, upload);
}

static void forget(void *context, enum status status, const char *why)
{
    (void)status, (void)why;
    struct upload *upload = context;
    transfer_free(&upload->transfer);
    free(upload->folder);
    free(upload);
}

void accept_upload(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    struct scheduler *scheduler = context;
    struct upload *upload = memory_new(1, sizeof *upload);
    transfer_accept(&upload->transfer, scheduler, stream,
                    &(struct stream_handler){take_batch, take_end, .closed = forget});
    if (scheduler->uploads)
        upload->transfer.receiver.parent = upload->folder =
            scheduler_uploads_of(scheduler, call_owner(scheduler, stream)->name);
}
