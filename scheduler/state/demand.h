/* A submission's resources and labels, in the form that the core takes. */
#pragma once

#include "scheduler/state/job.h"

/* The result borrows its labels from `labels`, which the caller frees. */
struct demand demand_of(const Submission *submission, uint32_t owner, struct text *labels);

/* What each of its workers takes. */
struct resources resources_of(const ResourcesSpec *spec);

bool strategy_is_known(const char *name);
void labels_join(char *const *labels, size_t count, struct text *out);

/* The milliseconds between a worker's heartbeats. */
int64_t heartbeat_of(const JobSpec *spec);
