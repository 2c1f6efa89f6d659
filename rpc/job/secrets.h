/* A job's `secrets`: variables whose values come from whoever starts it, and are masked in all that it says.
 *
 * Programs strip a value, or print its lines apart. So each line of a value is masked by itself, without the
 * white space around it. */
#pragma once

#include "base/string_list.h"
#include "base/text.h"
#include "rpc/job/diagnostics.h"
#include "rpc/proto/job.pb-c.h"

/* Adds a name to `secrets`, unless it is there. */
void secrets_add(JobSpec *job, const char *name);

/* Sets `secret_env` from our own environment. */
void secrets_take(JobSpec *job, struct diagnostics *diagnostics);

/* Appends the bytes to `out`, with "[secret NAME]" in place of each value. `secrets` are NAME=VALUE. Unless
 * `is_last`, it stops before what may be the start of a value. Returns how many bytes it has taken. */
size_t secrets_mask(struct strings secrets, const char *bytes, size_t size, bool is_last, struct text *out);

/* The same for a message, which may have been cut short. So it masks the start of a value too. The caller
 * frees the result. */
char *secrets_mask_string(struct strings secrets, const char *string);

static inline struct strings secrets_of(const JobSpec *job)
{
    return (struct strings){job->secret_env, job->n_secret_env};
}
