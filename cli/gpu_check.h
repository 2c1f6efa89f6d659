/* The short form of the GPU bundle, for `troupe doctor`. It trains a tiny GPT-2 with `troupe run`, so that it
 * meets whatever a real job would, and holds each result to the CPU's. */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>

struct gpu_case {
    const char *precision;
    size_t workers; /* more than one use NCCL */
    bool is_fused;
};

/* STATUS_INVALID if troupe refuses the job, as when a library is missing. After success `err` has the
 * job's first warning, or is empty. It ends within two minutes. */
enum status gpu_check(struct gpu_case what, struct error *err);
