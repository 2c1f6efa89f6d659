/* Finds room for a whole gang, or for none of it. */
#pragma once

#include "scheduler/core/core.h"

/* Packs the workers onto as few nodes as it can, and takes their CPUs and GPUs. NULL if they do not all fit.
 * The caller owns the array. */
struct core_worker *placement_claim(struct core *core, const struct demand *demand);

/* How many of the job's workers share the node of `worker`, itself included. */
uint32_t placement_neighbours(const struct core_job *job, uint32_t worker);
