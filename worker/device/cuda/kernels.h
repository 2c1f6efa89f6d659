/* The CUDA kernels. Each function queues the work of the device's function of that name. Sums are taken
 * in an order that depends only on shapes, so a job gives the same bits every time. */
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "worker/device/device.h"

enum { MAX_SUMMING_BLOCKS = 1024 };

/* Where a kernel's blocks leave their parts of two sums. In device memory, and zeroed at first. */
struct block_sums {
    double parts[MAX_SUMMING_BLOCKS][2];
    unsigned finished;
};

struct launcher {
    cudaStream_t stream;
    struct block_sums *sums;
};

/* update.cu */
cudaError_t launch_update(struct launcher on, const struct update_rule *rule, const struct update_span *spans,
                          size_t count);
cudaError_t launch_add(struct launcher on, float *total, const float *values, size_t count);
cudaError_t launch_lerp(struct launcher on, float *to, troupe_matrix from, float weight);
cudaError_t launch_add_squares(struct launcher on, double *total, const float *values, size_t count);
cudaError_t launch_bin_squares(struct launcher on, double *bins, const float *values, size_t count);

/* layers.cu */
cudaError_t launch_add_bias(struct launcher on, troupe_matrix x, troupe_matrix bias, bool relu);
cudaError_t launch_relu_backward(struct launcher on, troupe_matrix gradient, troupe_matrix output);
cudaError_t launch_sum_rows(struct launcher on, troupe_matrix sum, troupe_matrix x);
cudaError_t launch_cross_entropy(struct launcher on, const struct loss *loss);
cudaError_t launch_squared_error(struct launcher on, const struct loss *loss);
cudaError_t launch_convert(struct launcher on, troupe_matrix to, troupe_matrix from);
cudaError_t launch_gelu(struct launcher on, troupe_matrix out, troupe_matrix x, bool backward);

/* sequence.cu. A layer norm runs its backward pass if it has `gain_terms` to fill, shaped as x, whose rows
 * sum to the gain's gradient. */
cudaError_t launch_embed(struct launcher on, const struct embedding *of, bool backward);
cudaError_t launch_layer_norm(struct launcher on, const struct layer_norm *of, troupe_matrix gain_terms);
cudaError_t launch_causal_softmax(struct launcher on, troupe_matrix squares);
cudaError_t launch_softmax_backward(struct launcher on, troupe_matrix gradient, troupe_matrix weights);

#ifdef __cplusplus
}
#endif
