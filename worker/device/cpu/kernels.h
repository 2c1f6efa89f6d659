/* Single-threaded vector kernels, built once for each instruction set and chosen at run time. The
 * elementwise ones give the same bits in every set. */
#pragma once

#include "base/error.h"
#include "worker/device/update.h"

#include <stdbool.h>
#include <stddef.h>

struct kernel_set {
    const char *name;

    /* out = (sources[0] + sources[1]) + ..., where `out` may be one of the sources. */
    void (*sum)(float *out, const float *const *sources, size_t source_count, size_t count);
    double (*sum_squares)(const float *values, size_t count);
    void (*update)(const struct update_rule *rule, const struct update_span *span);
    void (*add_bias)(float *row, const float *bias, size_t count, bool relu);
    void (*relu_backward)(float *gradient, const float *output, size_t count);
    void (*add)(float *total, const float *values, size_t count);
};

enum { KERNEL_SET_COUNT = 3 };

/* Those that this processor can run, best first. Returns how many. */
size_t kernel_sets_usable(const struct kernel_set *out[KERNEL_SET_COUNT]);

/* The best, or the one that TROUPE_KERNELS names. */
enum status kernel_set_choose(const struct kernel_set **out, struct error *err);
