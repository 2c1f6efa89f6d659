/* The tokens that the scheduler takes beside the cluster's own.
 *
 * An owner's is random, and only its digest is stored. A job's is the job's id and a MAC of its identity
 * under the cluster's token. So none of those is stored, and each is good for as long as its job lives. */
#pragma once

#include "rpc/transport/server.h"
#include "scheduler/state/job.h"

/* An administrator's token has no role, and so is not restricted. */
enum role {
    ROLE_OWNER = 1,  /* of its own jobs */
    ROLE_WORKER = 2, /* of one job. An actor acts for its owner too. */
    ROLE_VIEWER = 4, /* of what its owner may see, as in the dashboard */
};

/* Its context is the scheduler. */
extern const struct token_checker token_checker;

/* What a job's workers get. */
struct short_string token_of_job(const struct scheduler *scheduler, const struct job *job);

/* What an actor asks of its callers. It opens nothing of the scheduler's. */
struct short_string token_of_callers(const struct scheduler *scheduler, const struct job *job);

#define OUT_OF_SCOPE "a job's own token does not open this"
