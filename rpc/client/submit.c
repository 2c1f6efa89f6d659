/* A submission is made, and if the scheduler lacks some of its files, made again once they are uploaded. */
#include "base/numbers.h"
#include "rpc/client/client.h"
#include "rpc/client/packing.h"
#include "rpc/files/sender.h"
#include "rpc/job/job.h"
#include "rpc/proto/message.h"

#include <fcntl.h>
#include <pwd.h>
#include <stdio.h>
#include <unistd.h>

struct upload {
    struct exchange exchange;
    struct file_sender sender;
    const Submission *submission;
    const struct strings *paths;
    const Receipt *receipt;
    size_t next; /* of those that are missing */
};

static enum status open_missing(void *context, struct outgoing_file *file, struct error *err)
{
    struct upload *upload = context;
    size_t index =
        upload->next < upload->receipt->n_missing ? upload->receipt->missing[upload->next++] : SIZE_MAX;
    if (index >= upload->paths->count)
        return STATUS_OK;

    file->fd = open(upload->paths->items[index], O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file->fd < 0)
        return error_set_errno(err, STATUS_FAILED, "read %s", upload->paths->items[index]);
    file->entry = message_copy(upload->submission->files[index]);
    return STATUS_OK;
}

static void pump(void *context)
{
    struct upload *upload = context;
    exchange_send_files(&upload->exchange, &upload->sender);
}

static enum status upload_missing(struct client *client, const Submission *submission,
                                  const struct strings *paths, const Receipt *receipt, struct error *err)
{
    struct upload upload = {{.drained = pump, .context = &upload},
                            {open_missing, .context = &upload},
                            submission,
                            paths,
                            .receipt = receipt};
    exchange_start(&upload.exchange, client, "Upload", NULL);
    pump(&upload);
    enum status status = exchange_wait(&upload.exchange, LOOP_FOR_EVER, err);
    sender_free(&upload.sender);
    return status == STATUS_OK ? status : error_wrap(err, status, "upload the job's files");
}

struct submit_call {
    struct exchange exchange;
    const Submission *submission;
    bool was_sent;
    Receipt *receipt;
};

static void send_submission(struct stream *stream, const Submission *whole)
{
    Submission part = *whole;
    size_t first = 0;
    do {
        part.n_files = size_min(CLIENT_NAMES_AT_ONCE, whole->n_files - first);
        part.files = part.n_files > 0 ? whole->files + first : NULL;
        first += part.n_files;
        part.has_more = first < whole->n_files;
        stream_send(stream, &part);
        submission__init(&part);
    } while (first < whole->n_files);
    stream_finish(stream, STATUS_OK, "");
}

static enum status take_receipt(void *context, const void *receipt, struct error *err)
{
    (void)err;
    struct submit_call *submit_call = context;
    if (!submit_call->was_sent)
        send_submission(submit_call->exchange.stream, submit_call->submission);
    else if (!submit_call->receipt)
        submit_call->receipt = message_copy(receipt);
    submit_call->was_sent = true;
    return STATUS_OK;
}

/* On success the caller calls message_free on *out. */
static enum status call_submit(struct client *client, const Submission *submission, Receipt **out,
                               struct error *err)
{
    struct submit_call submit_call = {{take_receipt, .context = &submit_call}, .submission = submission};
    exchange_start(&submit_call.exchange, client, "Submit", NULL);
    enum status status = exchange_wait(&submit_call.exchange, LOOP_FOR_EVER, err);
    *out = submit_call.receipt;
    if (submit_call.receipt)
        return STATUS_OK;
    if (status == STATUS_BROKEN && submit_call.was_sent)
        error_advise(err, CLIENT_MAY_BE_QUEUED);
    return status == STATUS_OK ? error_set(err, STATUS_FAILED, "the scheduler gave no answer") : status;
}

static char *describe_submitter(void)
{
    char host[64] = "", buffer[4096];
    struct passwd entry, *user = NULL;
    gethostname(host, sizeof host - 1);
    getpwuid_r(getuid(), &entry, buffer, sizeof buffer, &user);
    return user ? string_format("%.60s@%s", user->pw_name, host) : string_format("%u@%s", getuid(), host);
}

enum status client_submit(struct client *client, Submission *submission, uint32_t *job, struct error *err)
{
    struct strings paths = {0};
    if (submission->kind == JOB_KIND__TRAINING || submission->kind == JOB_KIND__COMMAND)
        submission->lease = client->contact.lease;
    if (!contact_is_private(&client->contact))
        message_set_string(&submission->submitter, describe_submitter());
    enum status status = contact_is_private(&client->contact) || submission->rerun_of
                             ? STATUS_OK
                             : submission_pack(submission, client->contact.token, &paths, err);
    *job = 0;
    for (int tries = 0; status == STATUS_OK && !*job; tries++) {
        Receipt *receipt;
        status = call_submit(client, submission, &receipt, err);
        if (status == STATUS_OK)
            *job = receipt->job;
        if (*job && *receipt->note)
            fprintf(stderr, "warning: %s\n", receipt->note);
        if (status == STATUS_OK && !*job)
            status = tries == 0 ? upload_missing(client, submission, &paths, receipt, err)
                                : error_set(err, STATUS_FAILED, "the scheduler did not keep the job's files");
        message_free(receipt);
    }
    strings_free(&paths);
    return status;
}

Submission *submission_of_job(const JobSpec *spec, const JobSpec *described)
{
    struct text yaml = {0};
    job_write(described, &yaml);
    Submission *submission = message_create(&submission__descriptor);
    submission->kind = spec->n_command > 0 ? JOB_KIND__COMMAND : JOB_KIND__TRAINING;
    submission->spec = message_copy(spec);
    submission->description = yaml.data;
    return submission;
}
