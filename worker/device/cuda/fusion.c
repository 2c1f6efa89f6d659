/* Starts and stops the fused kernels, and has their table of operations. */
#include "worker/device/cuda/fusion.h"

#include "base/memory.h"

#include <stdlib.h>

static enum status load(struct error *err)
{
    return sdpa_load(CUDNN_LIBRARY, err);
}

static enum status start(struct device *device, bool is_exact, struct error *err)
{
    struct cuda *cuda = cuda_of(device);
    struct fusion *fusion = cuda->fusion = memory_new(1, sizeof *fusion);
    fusion->is_exact = is_exact;
    void *tiles = NULL;
    enum status status = load(err);
    if (status == STATUS_OK)
        status = cuda_allocate(device, sizeof *fusion->tiles, &tiles, err);
    if (status != STATUS_OK)
        return status;
    fusion->tiles = tiles;

    struct cudaDeviceProp gpu = {0};
    if (cuda_check(cuda, cudaGetDeviceProperties(&gpu, cuda->index), "start cuDNN") &&
        cuda_check_blas(cuda, cublasLtCreate(&fusion->blas), "start cuBLASLt") &&
        sdpa_open(cuda->compute, 10 * gpu.major + gpu.minor, is_exact, &fusion->sdpa, err) != STATUS_OK)
        cuda_fail(cuda, "start cuDNN", err->message);
    return cuda_status(cuda, err);
}

static void stop(struct device *device)
{
    struct fusion *fusion = cuda_of(device)->fusion;
    copy_stream_download(device, NULL, NULL, 0, &(struct error){0}); /* a plan must outlive its kernels */
    attention_plans_free(fusion);
    sdpa_close(fusion->sdpa);
    product_plans_free(fusion);
    if (fusion->blas)
        cublasLtDestroy(fusion->blas);
    free(fusion);
    cuda_of(device)->fusion = NULL;
}

static size_t fallbacks(struct device *device)
{
    return cuda_of(device)->fusion->fallbacks;
}

static void convert(struct device *device, troupe_matrix to, troupe_matrix from)
{
    struct cuda *cuda = cuda_of(device);
    cuda_check(cuda, launch_fused_convert(cuda->launcher, to, from), "convert");
}

/* cuBLASLt's epilogues for this cannot add to a gradient, and the one after GELU gives only 16 bits. */
static troupe_matrix sum_rows(struct device *device, troupe_matrix sum, troupe_matrix x)
{
    struct cuda *cuda = cuda_of(device);
    struct row_sum task = {{sum}, x, .tiles = cuda->fusion->tiles};
    if (x.type == TROUPE_FLOAT32)
        task.rounded = cuda_workspace(cuda, WORKSPACE_COPY, x.rows, x.columns, cuda->precision);
    if (cuda->status == STATUS_OK)
        cuda_check(cuda, launch_fused_sum_rows(cuda->launcher, &task), "sum a bias's gradient");
    return x.type == TROUPE_FLOAT32 ? task.rounded : x;
}

static void layer_norm(struct device *device, const struct layer_norm *norm)
{
    struct cuda *cuda = cuda_of(device);
    cuda_check(cuda, launch_fused_layer_norm(cuda->launcher, norm), "troupe_layer_norm");
}

static void layer_norm_backward(struct device *device, const struct layer_norm *norm,
                                troupe_matrix bias_gradient)
{
    struct cuda *cuda = cuda_of(device);
    troupe_matrix parts = cuda_workspace(cuda, WORKSPACE_FIRST, layer_norm_part_count(norm->x.rows),
                                         2 * norm->x.columns, TROUPE_FLOAT32);
    struct row_sum sum = {{norm->gain_gradient, bias_gradient}, parts, .tiles = cuda->fusion->tiles};
    if (cuda->status == STATUS_OK &&
        cuda_check(cuda, launch_fused_layer_norm_backward(cuda->launcher, norm, parts),
                   "troupe_norm_backward"))
        cuda_check(cuda, launch_fused_sum_rows(cuda->launcher, &sum), "troupe_norm_backward");
}

static void cross_entropy(struct device *device, const struct loss *loss)
{
    struct cuda *cuda = cuda_of(device);
    cuda_check(cuda, launch_fused_cross_entropy(cuda->launcher, loss), "troupe_cross_entropy");
}

static void embed_backward(struct device *device, const struct embedding *embedding)
{
    struct cuda *cuda = cuda_of(device);
    cuda_check(cuda, launch_fused_embed_backward(cuda->launcher, embedding), "troupe_embed_backward");
}

const struct fused_ops cuda_fused = {
    .load = load,
    .start = start,
    .stop = stop,
    .fallbacks = fallbacks,
    .convert = convert,
    .multiply = fused_multiply,
    .sum_rows = sum_rows,
    .layer_norm = layer_norm,
    .layer_norm_backward = layer_norm_backward,
    .attention = fused_attend,
    .attention_backward = fused_attend_backward,
    .cross_entropy = cross_entropy,
    .embed_backward = embed_backward,
};
