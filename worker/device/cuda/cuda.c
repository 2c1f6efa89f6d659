/* The CUDA device: opening and closing it, and its table of operations. */
#include "worker/device/cuda/cuda.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "worker/device/fused.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void cuda_close(struct device *device)
{
    struct cuda *cuda = cuda_of(device);
    if (cuda->fusion)
        device->ops->fused->stop(device);
    if (cuda->blas)
        cublasDestroy(cuda->blas);
    while (cuda->block_count > 0)
        cuda_release(device, cuda->blocks[0].memory);
    copy_stream_close(cuda);
    if (cuda->switched)
        cudaEventDestroy(cuda->switched);
    if (cuda->compute && !cuda->allocator)
        cudaStreamDestroy(cuda->compute);
    free(cuda->blocks);
    free(cuda);
}

static enum status start_blas(struct cuda *cuda, struct error *err)
{
    enum status status = cuda_allocate(&cuda->device, BLAS_WORKSPACE_BYTES, &cuda->blas_workspace, err);
    if (status != STATUS_OK)
        return status;

    /* In this order: setting the stream resets the workspace. cuBLAS's default is true fp32, not TF32. */
    if (cuda_check_blas(cuda, cublasCreate(&cuda->blas), "start cuBLAS") &&
        cuda_check_blas(cuda, cublasSetStream(cuda->blas, cuda->compute), "start cuBLAS"))
        cuda_check_blas(cuda, cublasSetWorkspace(cuda->blas, cuda->blas_workspace, BLAS_WORKSPACE_BYTES),
                        "start cuBLAS");
    return cuda_status(cuda, err);
}

static enum status start(struct cuda *cuda, struct error *err)
{
    if (!cuda_check(cuda, cudaSetDevice(cuda->index), "open it") ||
        !cuda_check(cuda,
                    cuda->allocator ? cudaEventCreateWithFlags(&cuda->switched, cudaEventDisableTiming)
                                    : cudaStreamCreateWithFlags(&cuda->compute, cudaStreamNonBlocking),
                    "open it"))
        return cuda_status(cuda, err);
    copy_stream_open(cuda);

    void *sums = NULL;
    enum status status = cuda_allocate(&cuda->device, sizeof(struct block_sums), &sums, err);
    cuda->launcher = (struct launcher){cuda->compute, sums};
    return status == STATUS_OK && !cuda->allocator ? start_blas(cuda, err) : status;
}

static void cuda_set_stream(struct device *device, void *stream)
{
    struct cuda *cuda = cuda_of(device);
    if (stream == cuda->compute)
        return;

    cuda_check(cuda, cudaEventRecord(cuda->switched, cuda->compute), "change streams");
    cuda_check(cuda, cudaStreamWaitEvent(stream, cuda->switched, 0), "change streams");
    cuda->compute = cuda->launcher.stream = stream;
}

static void *cuda_stream(struct device *device)
{
    return cuda_of(device)->compute;
}

/* By its entry in CUDA_VISIBLE_DEVICES, so that the name means the same throughout the node. */
static void name_device(struct device *device, int index)
{
    const char *entry = getenv("CUDA_VISIBLE_DEVICES");
    for (int i = 0; entry && i < index; i++)
        entry = strchr(entry, ',') ? strchr(entry, ',') + 1 : NULL;
    if (entry)
        snprintf(device->name, sizeof device->name, "cuda:%.*s", (int)strcspn(entry, ","), entry);
    else
        snprintf(device->name, sizeof device->name, "cuda:%d", index);
}

static enum status cuda_open(const struct device_settings *settings, struct device **out, struct error *err)
{
    struct cuda *cuda = memory_new(1, sizeof *cuda);
    cuda->device.ops = &cuda_device;
    cuda->allocator = settings->allocator;
    cuda->index = settings->index;
    cuda->precision = type_size(settings->precision) == 2 ? settings->precision : TROUPE_FLOAT32;
    name_device(&cuda->device, settings->index);

    enum status status = start(cuda, err);
    if (status != STATUS_OK) {
        cuda_close(&cuda->device);
        return status;
    }
    *out = &cuda->device;
    return STATUS_OK;
}

static void cuda_convert(struct device *device, troupe_matrix to, troupe_matrix from)
{
    struct cuda *cuda = cuda_of(device);
    if (cuda->fusion)
        device->ops->fused->convert(device, to, from);
    else
        cuda_check(cuda, launch_convert(cuda->launcher, to, from), "convert");
}

static void cuda_gelu(struct device *device, troupe_matrix out, troupe_matrix x)
{
    struct cuda *cuda = cuda_of(device);
    cuda_check(cuda, launch_gelu(cuda->launcher, out, x, false), "troupe_gelu");
}

static void cuda_gelu_backward(struct device *device, troupe_matrix gradient, troupe_matrix x)
{
    struct cuda *cuda = cuda_of(device);
    cuda_check(cuda, launch_gelu(cuda->launcher, gradient, x, true), "troupe_gelu_backward");
}

static void cuda_embed(struct device *device, const struct embedding *embedding)
{
    struct cuda *cuda = cuda_of(device);
    cuda_check(cuda, launch_embed(cuda->launcher, embedding, false), "troupe_embed");
}

static void cuda_embed_backward(struct device *device, const struct embedding *embedding)
{
    struct cuda *cuda = cuda_of(device);
    cuda_check(cuda, launch_embed(cuda->launcher, embedding, true), "troupe_embed_backward");
}

static void cuda_layer_norm(struct device *device, const struct layer_norm *norm)
{
    struct cuda *cuda = cuda_of(device);
    cuda_check(cuda, launch_layer_norm(cuda->launcher, norm, (troupe_matrix){0}), "troupe_layer_norm");
}

static void cuda_layer_norm_backward(struct device *device, const struct layer_norm *norm)
{
    struct cuda *cuda = cuda_of(device);
    troupe_matrix terms =
        cuda_workspace(cuda, WORKSPACE_FIRST, norm->x.rows, norm->x.columns, TROUPE_FLOAT32);
    if (cuda->status == STATUS_OK &&
        cuda_check(cuda, launch_layer_norm(cuda->launcher, norm, terms), "troupe_layer_norm_backward"))
        cuda_check(cuda, launch_sum_rows(cuda->launcher, norm->gain_gradient, terms),
                   "troupe_layer_norm_backward");
}

static void cuda_copy(struct device *device, float *destination, const float *source, size_t count,
                      bool accumulate)
{
    struct cuda *cuda = cuda_of(device);
    if (accumulate)
        cuda_check(cuda, launch_add(cuda->launcher, destination, source, count), "copy");
    else
        cuda_copy_bytes(device, destination, source, count * sizeof *source);
}

static void cuda_lerp(struct device *device, float *to, troupe_matrix from, float weight)
{
    struct cuda *cuda = cuda_of(device);
    cuda_check(cuda, launch_lerp(cuda->launcher, to, from, weight), "troupe_lerp");
}

static void cuda_add_squares(struct device *device, double *total, const float *values, size_t count)
{
    struct cuda *cuda = cuda_of(device);
    cuda_check(cuda, launch_add_squares(cuda->launcher, total, values, count), "take the norm");
}

static void cuda_bin_squares(struct device *device, double bins[SQUARES_BINS], const float *values,
                             size_t count)
{
    struct cuda *cuda = cuda_of(device);
    cuda_check(cuda, launch_bin_squares(cuda->launcher, bins, values, count), "take the norm");
}

static void cuda_update(struct device *device, const struct update_rule *rule,
                        const struct update_span *spans, size_t count)
{
    struct cuda *cuda = cuda_of(device);
    cuda_check(cuda, launch_update(cuda->launcher, rule, spans, count), "update");
}

static void cuda_add_bias(struct device *device, troupe_matrix x, troupe_matrix bias, bool relu)
{
    struct cuda *cuda = cuda_of(device);
    cuda_check(cuda, launch_add_bias(cuda->launcher, x, bias, relu), "troupe_add_bias");
}

static void cuda_relu_backward(struct device *device, troupe_matrix gradient, troupe_matrix output)
{
    struct cuda *cuda = cuda_of(device);
    cuda_check(cuda, launch_relu_backward(cuda->launcher, gradient, output), "troupe_relu_backward");
}

static void cuda_sum_rows(struct device *device, troupe_matrix sum, troupe_matrix x)
{
    struct cuda *cuda = cuda_of(device);
    cuda_check(cuda, launch_sum_rows(cuda->launcher, sum, x), "troupe_sum_rows");
}

static void cuda_cross_entropy(struct device *device, const struct loss *loss)
{
    struct cuda *cuda = cuda_of(device);
    cuda_check(cuda, launch_cross_entropy(cuda->launcher, loss), "troupe_cross_entropy");
}

static void cuda_squared_error(struct device *device, const struct loss *loss)
{
    struct cuda *cuda = cuda_of(device);
    cuda_check(cuda, launch_squared_error(cuda->launcher, loss), "troupe_squared_error");
}

const struct device_ops cuda_device = {
#ifdef CUDNN_LIBRARY
    .fused = &cuda_fused,
#endif
    .open = cuda_open,
    .close = cuda_close,
    .allocate = cuda_allocate,
    .release = cuda_release,
    .peak_memory = cuda_peak_memory,
    .copy_bytes = cuda_copy_bytes,
    .has_room = cuda_has_room,
    .allocate_pinned = cuda_allocate_pinned,
    .park = cuda_park,
    .trim = cuda_trim,
    .set_stream = cuda_set_stream,
    .stream = cuda_stream,
    .check = cuda_check_device,
    .reserve = copy_stream_reserve,
    .stage = copy_stream_stage,
    .upload = copy_stream_upload,
    .download = copy_stream_download,
    .zero = cuda_zero,
    .copy = cuda_copy,
    .lerp = cuda_lerp,
    .add_squares = cuda_add_squares,
    .bin_squares = cuda_bin_squares,
    .update = cuda_update,
    .matmul = cuda_matmul,
    .add_bias = cuda_add_bias,
    .relu_backward = cuda_relu_backward,
    .sum_rows = cuda_sum_rows,
    .cross_entropy = cuda_cross_entropy,
    .squared_error = cuda_squared_error,
    .convert = cuda_convert,
    .embed = cuda_embed,
    .embed_backward = cuda_embed_backward,
    .layer_norm = cuda_layer_norm,
    .layer_norm_backward = cuda_layer_norm_backward,
    .gelu = cuda_gelu,
    .gelu_backward = cuda_gelu_backward,
    .attention = cuda_attention,
    .attention_backward = cuda_attention_backward,
};
