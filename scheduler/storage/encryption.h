/* The values of a job's `secrets` and of its --env are stored only encrypted, with AES-256-GCM. The key is in
 * a file of its own, so a copy of the database or of the results does not reveal them. Any thread. */
#pragma once

#include "base/error.h"
#include "rpc/proto/scheduler.pb-c.h"

#include <stdbool.h>

#define ENCRYPTION_KEY_FILE "env-1.key"

struct encryption_key {
    unsigned char bytes[32];
};

/* Makes the file if it is not there. With no `path`, the key is only in memory. */
enum status encryption_load_key(const char *path, struct encryption_key *out, struct error *err);

/* A submission as it is stored. It borrows all from the original but `encrypted_env`. */
struct encrypted_submission {
    Submission submission;
    JobSpec spec;
};

/* Without `keeps_secrets` it has only the values of --env. The caller calls encrypted_submission_free. */
void submission_encrypt(const struct encryption_key *key, const Submission *submission, bool keeps_secrets,
                        struct encrypted_submission *out);
void encrypted_submission_free(struct encrypted_submission *encrypted);

/* Puts the values back into one that was unpacked. */
enum status submission_decrypt(const struct encryption_key *key, Submission *submission, struct error *err);
