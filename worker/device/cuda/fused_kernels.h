/* The CUDA kernels behind worker/device/fused.h. As in kernels.h, the order of every sum depends only on
 * shapes and alignment. */
#pragma once

#include "worker/device/cuda/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "worker/device/fused.h"

/* Four blocks for each multiprocessor of a large GPU, so that all run at once. */
enum { RESIDENT_BLOCKS = 512, TILE_COLUMNS = 64 };

/* Where blocks that share a tile of columns leave their parts of its sums. In device memory, and zeroed at
 * first. */
struct tile_sums {
    float parts[RESIDENT_BLOCKS][TILE_COLUMNS];
    unsigned finished[RESIDENT_BLOCKS];
};

/* The sum of x's rows goes to the first of `sums`, and its further columns to the second. If x is fp32 and
 * `rounded` has data, x is also copied there. */
struct row_sum {
    troupe_matrix sums[2], x, rounded;
    struct tile_sums *tiles;
};

/* fused_rows.cu. A layer norm's backward pass fills `parts`, whose layer_norm_part_count rows of fp32 sum to
 * the gain's gradient and, beside that, the bias's. */
size_t layer_norm_part_count(size_t rows);
cudaError_t launch_fused_convert(struct launcher on, troupe_matrix to, troupe_matrix from);
cudaError_t launch_fused_sum_rows(struct launcher on, const struct row_sum *of);
cudaError_t launch_fused_layer_norm(struct launcher on, const struct layer_norm *of);
cudaError_t launch_fused_layer_norm_backward(struct launcher on, const struct layer_norm *of,
                                             troupe_matrix parts);

/* fused_tokens.cu */
cudaError_t launch_fused_cross_entropy(struct launcher on, const struct loss *loss);
cudaError_t launch_fused_embed_backward(struct launcher on, const struct embedding *of);

/* layers.cu: applies the epilogue to a product that has been stored without it. */
cudaError_t launch_epilogue(struct launcher on, const struct product *of);

#ifdef __cplusplus
}
#endif
