/* A job's own token, which its command's ranks get in place of the cluster's. It is the job's id and a MAC of
 * its identity under the cluster's token. So none is stored, and each is good for as long as its job lives.
 */
#pragma once

#include "scheduler/state/job.h"

struct short_string token_of_job(const struct scheduler *scheduler, const struct job *job);

/* A scope_finder, whose context is the scheduler: the id of the job that has this token, or 0. */
uint32_t token_find_job(void *context, const char *token);
