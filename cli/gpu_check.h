/* The short form of the GPU bundle, for `troupe doctor`. It trains a tiny GPT-2 with `troupe run`, so that it
 * meets whatever a real job would, and holds each result to the CPU's. */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>

/* What a job's last step reported, which depends on every kernel of the steps before. */
struct last_step {
    double loss, grad_norm;
};

/* The CPU's result at one precision. The first case that needs it fills in the rest. */
struct cpu_reference {
    const char *precision;
    bool is_trained;
    struct last_step last_step;
};

struct gpu_case {
    struct cpu_reference *reference;
    size_t workers; /* more than one use NCCL */
    bool is_fused;
};

/* STATUS_INVALID if troupe refuses the job, as when a library is missing. After success `err` has the
 * job's first warning, or is empty. It ends within two minutes. */
enum status gpu_check(struct gpu_case what, struct error *err);
