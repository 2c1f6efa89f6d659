/* Lists a cluster's jobs, a page at a time. */
#pragma once

#include "rpc/client/client.h"

/* The jobs come in the order of their ids. `ended_before` is set if the filter's `max_ended` may have left
 * some out. The caller calls message_free on *out, even after a failure. */
enum status client_list_jobs(struct client *client, JobFilter filter, JobList **out, struct error *err);

uint32_t job_info_id(const JobInfo *info);
