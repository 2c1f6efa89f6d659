#include "scheduler/state/token.h"

#include "rpc/transport/server.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ID_DIGITS = 8, MAC_DIGITS = 56 }; /* together they fill a contact's token */

struct short_string token_of_job(const struct scheduler *scheduler, const struct job *job)
{
    struct short_string name, token;
    snprintf(name.string, sizeof name.string, "job %u %016" PRIx64, job->id, job->submission->identity);
    snprintf(token.string, sizeof token.string, "%0*x%.*s", ID_DIGITS, job->id, MAC_DIGITS,
             identity_sign(&scheduler->identity, name.string).hex);
    return token;
}

uint32_t token_find_job(void *context, const char *token)
{
    char id[ID_DIGITS + 1] = "";
    memcpy(id, token, strnlen(token, ID_DIGITS));
    const struct job *job = job_find(context, (uint32_t)strtoul(id, NULL, 16));
    return job && job_is_command(job) && tokens_are_equal(token, token_of_job(context, job).string) ? job->id
                                                                                                    : 0;
}
