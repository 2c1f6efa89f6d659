/* The same matrix on two devices: on the CPU as floats, and on the GPU in any type. */
#pragma once

#include "tests/unit/unit.h"

#include "worker/device/device.h"

struct twins {
    troupe_matrix cpu, gpu;
};

struct bench {
    struct device_arena cpu, gpu;
    struct rng rng;
    bool is_skewed; /* the GPU's matrices then start and stride off any boundary */
    double worst;   /* of the differences so far, as a share of what was allowed */
};

/* Uniform within `scale`, and rounded to the type on both. Each row has a gap after it. */
struct twins twins_make(struct bench *bench, size_t rows, size_t columns, uint32_t type, float scale);

/* Numbers below `limit`. */
struct twins twins_make_tokens(struct bench *bench, size_t rows, size_t columns, size_t limit);

/* Gives the GPU the CPU's values, rounded to its type, and the CPU those. */
void twins_share(struct bench *bench, struct twins twins);

/* Each element may differ by `tolerance` times the sum of its size and `typical`. Gaps must be untouched. */
#define assert_twins_close(bench, twins, tolerance, typical) \
    twins_compare(bench, twins, tolerance, typical, #twins)
void twins_compare(struct bench *bench, struct twins twins, double tolerance, double typical,
                   const char *name);

/* test_fused.c: runs its tests, and returns how many failed. */
int test_fused_kernels(const struct device_ops *ops, bool at_full_size);
