/* What a job that has ended was submitted with, kept in its results so that it can be run again:
 *
 *     .troupe/submission-1   its Submission, without its secrets
 *     .troupe/uploads/       a hard link to each of its uploads, by its SHA-256
 *
 * So an upload takes room once, and for as long as any job has it. `uploads` is the owner's folder of blobs.
 * Any thread. */
#pragma once

#include "rpc/job/outputs.h"
#include "scheduler/storage/encryption.h"

#define ORIGINAL_UPLOADS OUTPUT_PRIVATE "/uploads"

enum status original_keep(const char *results, const Submission *submission, const char *uploads,
                          const struct encryption_key *key, struct error *err);

/* It is not decrypted. On success the caller calls message_free. */
enum status original_read(const char *results, Submission **out, struct error *err);

/* Puts back into `uploads` those of the submission's files that are no longer there. */
enum status original_restore_uploads(const char *results, const Submission *submission, const char *uploads,
                                     struct error *err);
