/* A submission is made, and if the scheduler lacks some of its files, made again once they are uploaded. */
#include "rpc/client/client.h"
#include "rpc/client/packing.h"
#include "rpc/files/chunks.h"
#include "rpc/job/job.h"
#include "rpc/proto/message.h"

enum { IN_FLIGHT = 4 };

struct upload {
    struct exchange exchange;
    struct chunk_reader reader;
};

static void pump(void *context)
{
    struct upload *upload = context;
    struct exchange *exchange = &upload->exchange;
    while (!chunk_reader_is_done(&upload->reader) && stream_backlog(exchange->stream) < IN_FLIGHT) {
        FileChunk chunk;
        enum status status = chunk_read(&upload->reader, &chunk, &exchange->failure);
        if (status != STATUS_OK) {
            exchange_fail(exchange, status);
            return;
        }
        stream_send(exchange->stream, &chunk);
    }
    if (chunk_reader_is_done(&upload->reader))
        stream_finish(exchange->stream, STATUS_OK, "");
}

static enum status upload_missing(struct client *client, const Submission *submission,
                                  const struct strings *paths, const Receipt *receipt, struct error *err)
{
    struct upload upload = {.exchange = {.drained = pump, .context = &upload}};
    upload.reader.limits = memory_new(receipt->n_missing, sizeof *upload.reader.limits);
    for (size_t i = 0; i < receipt->n_missing && receipt->missing[i] < paths->count; i++) {
        const UploadedFile *file = submission->files[receipt->missing[i]];
        strings_add(&upload.reader.paths, string_copy(paths->items[receipt->missing[i]]));
        strings_add(&upload.reader.names, string_copy(file->sha256));
        upload.reader.limits[i] = file->bytes;
    }

    exchange_start(&upload.exchange, client, "Upload", NULL);
    pump(&upload);
    enum status status = exchange_wait(&upload.exchange, LOOP_FOR_EVER, err);
    chunk_reader_free(&upload.reader);
    return status == STATUS_OK ? status : error_wrap(err, status, "upload the job's files");
}

enum status client_submit(struct client *client, Submission *submission, uint32_t *job, struct error *err)
{
    struct strings paths = {0};
    enum status status =
        contact_is_private(&client->contact) ? STATUS_OK : submission_pack(submission, &paths, err);
    *job = 0;
    for (int tries = 0; status == STATUS_OK && !*job; tries++) {
        struct replies replies;
        status = client_ask(client, "Submit", submission, 1, &replies, err);
        if (status == STATUS_OK)
            *job = ((const Receipt *)replies.items[0])->job;
        if (status == STATUS_OK && !*job)
            status = tries == 0 ? upload_missing(client, submission, &paths, replies.items[0], err)
                                : error_set(err, STATUS_FAILED, "the scheduler did not keep the job's files");
        replies_free(&replies);
    }
    strings_free(&paths);
    return status;
}

enum status client_submit_job(struct client *client, const JobSpec *spec, const JobSpec *described,
                              uint32_t *job, struct error *err)
{
    struct text yaml = {0};
    job_write(described, &yaml);
    Submission *submission = message_create(&submission__descriptor);
    submission->kind = spec->n_command > 0 ? JOB_KIND__COMMAND : JOB_KIND__TRAINING;
    submission->spec = message_copy(spec);
    submission->description = yaml.data;

    enum status status = client_submit(client, submission, job, err);
    message_free(submission);
    return status;
}
