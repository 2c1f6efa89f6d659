/* Single-threaded vector kernels, built once for each instruction set and chosen at run time. The
 * elementwise ones give the same bits in every set. */
#pragma once

#include "base/error.h"
#include "worker/device/cpu/matrix.h"
#include "worker/device/update.h"

#include <stdbool.h>
#include <stddef.h>

enum { CACHE_LINE = 16 }; /* in floats */

/* A product is thin if its shortest side is at most this. */
enum { THIN_MOST = 256, THIN_SCRATCH_FLOATS = 72 << 10 };

typedef void thin_kernel(troupe_matrix c, troupe_matrix a, troupe_matrix b, float *scratch);

/* Kernels over one row, in rows.c. Their bits depend on the set. */
struct row_kernels {
    /* Turns logits into `weight` times their softmax, after scaling them. Returns the sum of their
     * exponentials over that of the highest. */
    float (*softmax)(float *out, const float *logits, size_t count, float scale, float weight);

    /* gradient = scale * p * (gradient - p . gradient) */
    void (*softmax_backward)(float *gradient, const float *p, size_t count, float scale);
    float (*maximum)(const float *values, size_t count);

    void (*gelu)(float *out, const float *x, size_t count);
    void (*gelu_backward)(float *gradient, const float *x, size_t count);
    void (*layer_norm)(float *out, const float *x, const float *gain, const float *bias, size_t count);

    /* Adds to both gradients. */
    void (*layer_norm_backward)(float *x_gradient, float *gain_gradient, const float *out_gradient,
                                const float *x, const float *gain, size_t count);
};

struct kernel_set {
    const char *name;

    /* out = (sources[0] + sources[1]) + ..., where `out` may be one of the sources. */
    void (*sum)(float *out, const float *const *sources, size_t source_count, size_t count);
    double (*sum_squares)(const float *values, size_t count);
    float (*block_squares)(const float *values); /* of SQUARES_BLOCK */

    /* `others_read` hints that other cores will read the parameters next. */
    void (*update)(const struct update_rule *rule, const struct update_span *span, bool others_read);

    void (*add_bias)(float *row, const float *bias, size_t count, bool relu);
    void (*relu_backward)(float *gradient, const float *output, size_t count);
    void (*add)(float *total, const float *values, size_t count);
    void (*lerp)(float *to, const float *from, size_t count, float weight);

    /* `type` is a 16-bit one. */
    void (*narrow)(uint16_t *to, const float *from, size_t count, uint32_t type);
    void (*widen)(float *to, const uint16_t *from, size_t count, uint32_t type);

    const struct row_kernels *rows;

    /* As troupe_matmul, for any shapes. NULL where BLIS does them all. */
    thin_kernel *thin_matmul;
};

/* In a file that is built for each set, a name with the set's suffix. */
#define KERNEL_NAME(stem) KERNEL_NAME_IN(stem, SET)
#define KERNEL_NAME_IN(stem, set) KERNEL_NAME_JOINED(stem, set)
#define KERNEL_NAME_JOINED(stem, set) stem##_##set

extern const struct kernel_set kernels_avx512, kernels_avx2, kernels_portable;
extern const struct row_kernels rows_avx512, rows_avx2, rows_portable;
thin_kernel thin_matmul_avx512, thin_matmul_avx2;

enum { KERNEL_SET_COUNT = 3 };

/* The sets that this processor can run, best first. Returns how many. */
size_t kernel_sets_usable(const struct kernel_set *out[KERNEL_SET_COUNT]);

/* The best, or the one that TROUPE_KERNELS names. */
enum status kernel_set_choose(const struct kernel_set **out, struct error *err);
