#include "scheduler/state/token.h"

#include "scheduler/state/owner.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ID_DIGITS = 8, MAC_DIGITS = 56 }; /* together they fill a contact's token */

static struct short_string derive(const struct scheduler *scheduler, const struct job *job,
                                  const char *purpose)
{
    struct short_string name, token;
    snprintf(name.string, sizeof name.string, "%s %u %016" PRIx64, purpose, job->id,
             job->submission->identity);
    snprintf(token.string, sizeof token.string, "%0*x%.*s", ID_DIGITS, job->id, MAC_DIGITS,
             identity_sign(&scheduler->identity, name.string).hex);
    return token;
}

struct short_string token_of_job(const struct scheduler *scheduler, const struct job *job)
{
    return derive(scheduler, job, "job");
}

struct short_string token_of_callers(const struct scheduler *scheduler, const struct job *job)
{
    return derive(scheduler, job, "callers");
}

static bool identify_worker(const struct scheduler *scheduler, const char *token, struct principal *out)
{
    char id[ID_DIGITS + 1] = "";
    memcpy(id, token, strnlen(token, ID_DIGITS));
    const struct job *job = job_find(scheduler, (uint32_t)strtoul(id, NULL, 16));
    if (!job || !tokens_are_equal(token, token_of_job(scheduler, job).string))
        return false;

    bool acts_for_owner =
        job->submission->kind == JOB_KIND__ACTOR && !owner_is_revoked(scheduler, job->owner);
    *out = (struct principal){ROLE_WORKER | (acts_for_owner ? ROLE_OWNER : 0), job->owner, job->id};
    return true;
}

/* Digests are compared, so the time that it takes says nothing of a token. */
static bool identify_owner(const struct scheduler *scheduler, const char *token, struct principal *out)
{
    struct digest digest = digest_of(token);
    for (uint32_t number = 0; number < scheduler->owner_count; number++) {
        const StoredOwner *owner = scheduler->owners[number];
        bool is_viewer = strcmp(digest.hex, owner->viewer_digest) == 0;
        if (is_viewer || strcmp(digest.hex, owner->token_digest) == 0) {
            *out = (struct principal){is_viewer                 ? ROLE_VIEWER
                                      : owner->is_administrator ? 0
                                                                : ROLE_OWNER,
                                      number, 0};
            return true;
        }
    }

    *out = (struct principal){.roles = ROLE_VIEWER};
    return tokens_are_equal(token, token_of_viewer(scheduler->identity.contact.token).string);
}

static bool identify(void *scheduler, const char *token, struct principal *out)
{
    return identify_worker(scheduler, token, out) || identify_owner(scheduler, token, out);
}

static const char *explain_refusal(struct principal principal)
{
    return principal.job                    ? OUT_OF_SCOPE
           : principal.roles == ROLE_VIEWER ? "the token of a link to the dashboard does not open this"
                                            : "only an administrator's token opens this";
}

const struct token_checker token_checker = {identify, explain_refusal};
