/* What `troupe submit` and `rerun` share. */
#pragma once

#include "cli/remote.h"

/* Applies --after and --array, queues the job or jobs as the remote's, and prints their ids. With --wait it
 * follows them to their end. `total_steps` is 0 if it is not known. */
enum status submit_and_follow(struct remote *remote, Submission *submission, int64_t total_steps,
                              struct error *err);
