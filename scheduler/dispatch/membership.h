/* The members of a training job's latest generation. */
#pragma once

#include "scheduler/state/job.h"

/* By rank, with leavers last; some may be NULL. The caller frees the list. */
const struct core_worker **membership_by_rank(const struct core_job *job);

/* The collective back end of those who stay. */
const char *membership_backend(const struct scheduler *scheduler, const struct core_job *job);

/* The one for host memory, in a group of the first `ranks` members. */
const char *membership_host_backend(const struct scheduler *scheduler, const struct core_job *job,
                                    uint32_t ranks);

/* Once all have listened: notes them in job->membership, which is recorded when the group is ready. */
void membership_prepare(struct scheduler *scheduler, struct job *job);
