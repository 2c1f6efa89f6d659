#include "scheduler/storage/original.h"

#include "base/file.h"
#include "rpc/files/blobs.h"
#include "rpc/proto/message.h"

#include <stdlib.h>
#include <unistd.h>

#define SUBMISSION OUTPUT_PRIVATE "/submission-1"

static enum status link_uploads(const Submission *submission, const char *from, const char *to,
                                struct error *err)
{
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < submission->n_files; i++) {
        const char *name = submission->files[i]->sha256;
        if (!blob_is_name(name) || blob_touch(to, name))
            continue;

        char *source = path_join(from, name), *path = path_join(to, name);
        status = file_link(source, path, err);
        free(path);
        free(source);
    }
    return status;
}

enum status original_keep(const char *results, const Submission *submission, const char *uploads,
                          const struct encryption_key *key, struct error *err)
{
    struct encrypted_submission encrypted;
    struct text packed = {0};
    submission_encrypt(key, submission, false, &encrypted);
    message_pack(&encrypted.submission, &packed);
    encrypted_submission_free(&encrypted);

    char *path = path_join(results, SUBMISSION), *kept = path_join(results, ORIGINAL_UPLOADS);
    unlink(path); /* a job whose end was not stored ends again */
    enum status status = link_uploads(submission, uploads, kept, err);
    if (status == STATUS_OK)
        status = file_append(path, packed.data, packed.length, &(size_t){0}, err);
    text_free(&packed);
    free(kept);
    free(path);
    return status;
}

enum status original_read(const char *results, Submission **out, struct error *err)
{
    struct text packed = {0};
    char *path = path_join(results, SUBMISSION);
    enum status status = path_exists(path)
                             ? file_read(path, SIZE_MAX / 2, &packed, err)
                             : error_set(err, STATUS_FAILED,
                                         "its code was not kept: it is an actor, or ended under an "
                                         "earlier release, or the scheduler's disk was full");
    Submission *submission =
        status == STATUS_OK ? message_unpack(&submission__descriptor, message_bytes(&packed)) : NULL;
    if (submission && submission->spec) {
        *out = submission;
    } else {
        message_free(submission);
        status = status == STATUS_OK ? error_set(err, STATUS_FAILED, "%s is damaged", path) : STATUS_FAILED;
    }
    text_free(&packed);
    free(path);
    return status;
}

enum status original_restore_uploads(const char *results, const Submission *submission, const char *uploads,
                                     struct error *err)
{
    char *kept = path_join(results, ORIGINAL_UPLOADS);
    enum status status = link_uploads(submission, kept, uploads, err);
    free(kept);
    return status;
}
