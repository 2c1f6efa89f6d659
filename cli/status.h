/* How one job is put in words. */
#pragma once

#include "base/text.h"
#include "rpc/proto/scheduler.pb-c.h"

/* Its name, with its index if it is one of an array. The caller frees it. */
char *job_title(const JobInfo *job);

/* Why it waits, or why it failed and what the rank that failed first said. The caller frees it. */
char *job_explain(const JobInfo *job);

/* As "1:02:03", or "-" if it has not started. */
struct short_string format_running_time(const JobInfo *job);
