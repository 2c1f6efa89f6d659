/* Upload and Fetch. */
#include "rpc/files/blobs.h"
#include "rpc/files/chunks.h"
#include "rpc/proto/message.h"
#include "scheduler/driver.h"

#include <stdlib.h>

enum { IN_FLIGHT = 4 };

struct transfer {
    struct scheduler *scheduler;
    struct stream *stream;
    uint64_t identity;
    bool was_asked, is_over;
    struct chunk_reader reader;
};

static void finish(struct transfer *transfer, enum status status, const struct error *err)
{
    transfer->is_over = true;
    stream_finish(transfer->stream, status, status == STATUS_OK ? "" : err->message);
}

static void store_chunk(void *context, const void *message)
{
    struct transfer *transfer = context;
    const FileChunk *chunk = message;
    struct error err;
    enum status status;
    if (!transfer->scheduler->uploads || !blob_is_name(chunk->name) || chunk->is_appended ||
        chunk->offset > BLOBS_MOST_BYTES)
        status = error_set(&err, STATUS_INVALID, "an upload is named by its SHA-256, and has at most %s",
                           phrase_bytes(BLOBS_MOST_BYTES).string);
    else
        status = chunk_write(transfer->scheduler->uploads, transfer->identity, chunk, chunk->name, &err);
    if (status != STATUS_OK)
        finish(transfer, status, &err);
}

static void end_upload(void *context)
{
    struct transfer *transfer = context;
    struct error err;
    finish(transfer,
           transfer->scheduler->uploads ? folder_sync(transfer->scheduler->uploads, &err) : STATUS_OK, &err);
}

static void pump(void *context)
{
    struct transfer *transfer = context;
    struct error err;
    while (transfer->was_asked && !transfer->is_over && stream_backlog(transfer->stream) < IN_FLIGHT) {
        FileChunk chunk;
        bool is_done = chunk_reader_is_done(&transfer->reader);
        enum status status = is_done ? STATUS_OK : chunk_read(&transfer->reader, &chunk, &err);
        if (is_done || status != STATUS_OK)
            finish(transfer, status, &err);
        else if (*chunk.name)
            stream_send(transfer->stream, &chunk);
    }
}

/* A job that runs may prune a checkpoint while it is being read. */
static enum status list_results(struct transfer *transfer, const FetchRequest *request, struct error *err)
{
    JobNews *news;
    enum status status = job_look_up(transfer->scheduler, request->job, &news, err);
    message_free(news);
    if (status != STATUS_OK)
        return status;
    if (*request->folder && !path_is_confined(request->folder))
        return error_set(err, STATUS_INVALID, "%s is not a folder of the results",
                         phrase_quoted(request->folder).string);

    struct strings names = {0};
    char *root = job_folder(transfer->scheduler, request->job), *folder = path_join(root, request->folder);
    folder_list(folder, results_hide, SIZE_MAX, &names);
    for (size_t i = 0; i < names.count; i++)
        chunk_reader_add(&transfer->reader, folder, names.items[i]);
    transfer->reader.skips_missing = true;
    strings_free(&names);
    free(folder);
    free(root);
    return STATUS_OK;
}

static void start_fetch(void *context, const void *message)
{
    struct transfer *transfer = context;
    const FetchRequest *request = message;
    if (transfer->was_asked)
        return;

    struct error err;
    enum status status = request->job ? list_results(transfer, request, &err) : STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < request->n_sha256; i++) {
        if (transfer->scheduler->uploads && blob_is_name(request->sha256[i]))
            chunk_reader_add(&transfer->reader, transfer->scheduler->uploads, request->sha256[i]);
        else
            status = error_set(&err, STATUS_INVALID, "an upload is named by its SHA-256");
    }

    transfer->was_asked = true;
    if (status != STATUS_OK)
        finish(transfer, status, &err);
    pump(transfer);
}

static void refuse_if_unasked(void *context)
{
    struct transfer *transfer = context;
    if (!transfer->was_asked)
        stream_finish(transfer->stream, STATUS_INVALID, "the call carried no request");
}

static void forget(void *context, enum status status, const char *why)
{
    (void)status, (void)why;
    chunk_reader_free(&((struct transfer *)context)->reader);
    free(context);
}

static void accept_transfer(struct scheduler *scheduler, struct stream *stream,
                            const struct stream_handler *handler)
{
    struct transfer *transfer = memory_new(1, sizeof *transfer);
    *transfer = (struct transfer){scheduler, stream, .identity = random_identity()};
    stream_handle(stream, handler, transfer);
}

void accept_upload(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    accept_transfer(context, stream, &(struct stream_handler){store_chunk, end_upload, .closed = forget});
}

void accept_fetch(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    accept_transfer(context, stream, &(struct stream_handler){start_fetch, refuse_if_unasked, pump, forget});
}
