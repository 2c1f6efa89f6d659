/* What cuBLAS computes: matrix products, and most of attention. Sums are always taken in fp32. */
#include "worker/device/cuda/cuda.h"

#include <math.h>

/* Matrices of one shape, each `step` elements after the one before. */
struct batch {
    troupe_matrix first;
    size_t step;
};

cublasOperation_t cuda_operation_of(troupe_matrix matrix)
{
    return matrix.flags & TROUPE_TRANSPOSED ? CUBLAS_OP_T : CUBLAS_OP_N;
}

cudaDataType cuda_type_of(troupe_matrix matrix)
{
    return matrix.type == TROUPE_FLOAT32    ? CUDA_R_32F
           : matrix.type == TROUPE_BFLOAT16 ? CUDA_R_16BF
                                            : CUDA_R_16F;
}

/* cuBLAS is column-major, so it sees every matrix transposed, and is asked for cᵀ = bᵀ aᵀ. With the FAST
 * kinds it rounds fp32 factors itself, for the tensor cores. */
static void multiply(struct cuda *cuda, size_t count, float scale, struct batch c, struct batch a,
                     struct batch b)
{
    float keep = c.first.flags & TROUPE_ACCUMULATE ? 1 : 0;
    cublasComputeType_t compute = a.first.type == cuda->precision      ? CUBLAS_COMPUTE_32F
                                  : cuda->precision == TROUPE_BFLOAT16 ? CUBLAS_COMPUTE_32F_FAST_16BF
                                                                       : CUBLAS_COMPUTE_32F_FAST_16F;
    if (cuda->status == STATUS_OK)
        cuda_check_blas(cuda,
                        cublasGemmStridedBatchedEx_64(
                            cuda->blas, cuda_operation_of(b.first), cuda_operation_of(a.first),
                            (int64_t)c.first.columns, (int64_t)c.first.rows, (int64_t)a.first.columns, &scale,
                            b.first.data, cuda_type_of(b.first), (int64_t)b.first.stride, (long long)b.step,
                            a.first.data, cuda_type_of(a.first), (int64_t)a.first.stride, (long long)a.step,
                            &keep, c.first.data, cuda_type_of(c.first), (int64_t)c.first.stride,
                            (long long)c.step, (int64_t)count, compute, CUBLAS_GEMM_DEFAULT),
                        "multiply matrices");
}

/* cuBLAS wants both factors of one type, and the weights are 16-bit already. */
troupe_matrix cuda_rounded(struct cuda *cuda, enum workspace workspace, troupe_matrix matrix)
{
    if (matrix.type == cuda->precision)
        return matrix;
    if (matrix.flags & TROUPE_TRANSPOSED)
        return troupe_transposed(cuda_rounded(cuda, workspace, troupe_transposed(matrix)));

    troupe_matrix copy = cuda_workspace(cuda, workspace, matrix.rows, matrix.columns, cuda->precision);
    if (cuda->status == STATUS_OK)
        cuda_check(cuda, launch_convert(cuda->launcher, copy, matrix), "round a matrix");
    return copy;
}

void cuda_matmul(struct device *device, troupe_matrix c, troupe_matrix a, troupe_matrix b)
{
    struct cuda *cuda = cuda_of(device);
    multiply(cuda, 1, 1, (struct batch){c, 0}, (struct batch){cuda_rounded(cuda, WORKSPACE_FIRST, a), 0},
             (struct batch){cuda_rounded(cuda, WORKSPACE_SECOND, b), 0});
}

/* Attention goes a sample at a time, with its heads as the batch. The attention matrices exist in full. */

enum part { QUERIES, KEYS, VALUES };

static struct batch heads_of(const struct attention *attention, troupe_matrix matrix, size_t first_row,
                             enum part part)
{
    size_t size = attention->out.columns / attention->heads;
    float *data = (float *)matrix.data + first_row * matrix.stride + part * attention->out.columns;
    return (struct batch){{data, attention->length, size, matrix.stride, TROUPE_FLOAT32, 0}, size};
}

/* `all` has the heads' attention matrices one below another. */
static struct batch attention_batch(troupe_matrix all)
{
    all.rows = all.columns;
    return (struct batch){all, all.rows * all.stride};
}

static struct batch transposed(struct batch batch)
{
    return (struct batch){troupe_transposed(batch.first), batch.step};
}

static float scale_of(const struct attention *attention)
{
    return sqrtf((float)attention->heads / (float)attention->out.columns);
}

static troupe_matrix attention_workspace(struct cuda *cuda, enum workspace workspace,
                                         const struct attention *attention)
{
    return cuda_workspace(cuda, workspace, attention->heads * attention->length, attention->length,
                          TROUPE_FLOAT32);
}

static troupe_matrix compute_weights(struct cuda *cuda, const struct attention *attention, size_t row)
{
    troupe_matrix weights = attention_workspace(cuda, WORKSPACE_FIRST, attention);
    multiply(cuda, attention->heads, scale_of(attention), attention_batch(weights),
             heads_of(attention, attention->qkv, row, QUERIES),
             transposed(heads_of(attention, attention->qkv, row, KEYS)));
    if (cuda->status == STATUS_OK)
        cuda_check(cuda, launch_causal_softmax(cuda->launcher, weights), "troupe_attention");
    return weights;
}

void cuda_attention(struct device *device, const struct attention *attention)
{
    struct cuda *cuda = cuda_of(device);
    for (size_t row = 0; row < attention->out.rows; row += attention->length)
        multiply(cuda, attention->heads, 1, heads_of(attention, attention->out, row, 0),
                 attention_batch(compute_weights(cuda, attention, row)),
                 heads_of(attention, attention->qkv, row, VALUES));
}

void cuda_attention_backward(struct device *device, const struct attention *attention)
{
    struct cuda *cuda = cuda_of(device);
    size_t heads = attention->heads;
    float scale = scale_of(attention);
    troupe_matrix qkv = attention->qkv, gradient = attention->qkv_gradient;
    for (size_t row = 0; row < attention->out.rows; row += attention->length) {
        troupe_matrix weights = compute_weights(cuda, attention, row),
                      weights_grad = attention_workspace(cuda, WORKSPACE_SECOND, attention);
        struct batch out = heads_of(attention, attention->out, row, 0);
        multiply(cuda, heads, 1, heads_of(attention, gradient, row, VALUES),
                 transposed(attention_batch(weights)), out);
        multiply(cuda, heads, 1, attention_batch(weights_grad), out,
                 transposed(heads_of(attention, qkv, row, VALUES)));
        if (cuda->status == STATUS_OK)
            cuda_check(cuda, launch_softmax_backward(cuda->launcher, weights_grad, weights),
                       "troupe_attention_backward");
        multiply(cuda, heads, scale, heads_of(attention, gradient, row, QUERIES),
                 attention_batch(weights_grad), heads_of(attention, qkv, row, KEYS));
        multiply(cuda, heads, scale, heads_of(attention, gradient, row, KEYS),
                 transposed(attention_batch(weights_grad)), heads_of(attention, qkv, row, QUERIES));
    }
}
