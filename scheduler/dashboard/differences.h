/* The keys of job.yaml in which some jobs differ. */
#pragma once

#include "base/string_list.h"
#include "base/text.h"

enum { DIFFERENCES_MAX_JOBS = 10 };

/* Appends an object, whose lists have an item for each of the results `folders`. A job with no readable
 * job.yaml takes no part. A value under `env` is never written: a number stands for it, which jobs with equal
 * values share. */
void differences_write_json(const struct strings *folders, struct text *out);
