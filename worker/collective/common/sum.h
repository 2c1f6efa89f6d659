/* The reduction that the back ends on the host share, so that they give the same bits. */
#pragma once

#include "worker/collective/collective.h"
#include "worker/device/cpu/kernels.h"

/* out = the sum of the sources, in their order. `out` may be one of them. Halves are rounded once, at the
 * end. */
void items_sum(const struct kernel_set *kernels, const struct operation *operation, void *out,
               const void *const *sources, size_t source_count, size_t count);
