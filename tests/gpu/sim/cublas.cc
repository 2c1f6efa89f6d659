/* Column-major products, as cuBLAS's manual defines them. */
#include "tests/gpu/sim/sim.h"

#include "base/floats.h"

#include <cublas_v2.h>

struct cublasContext {
    cudaStream_t stream;
};

namespace
{

float round_to(cudaDataType type, float value)
{
    return type == CUDA_R_32F   ? value
           : type == CUDA_R_16F ? float_from_half(half_from_float(value))
                                : float_from_bfloat(bfloat_from_float(value));
}

/* op(matrix), which is `rows` by `columns`, for each of a batch. */
struct operand {
    const void *data;
    cudaDataType type;
    cublasOperation_t operation;
    int64_t rows, columns, leading, step;

    bool is_valid(int64_t count) const
    {
        int64_t height = operation == CUBLAS_OP_N ? rows : columns, width = rows + columns - height;
        auto elements = static_cast<size_t>((count - 1) * step + (width - 1) * leading + height);
        sim::require_device(data, elements * (type == CUDA_R_32F ? 4 : 2), "a matrix for cuBLAS");
        return leading >= height;
    }

    float at(int64_t index, int64_t row, int64_t column) const
    {
        int64_t place =
            index * step + (operation == CUBLAS_OP_N ? column * leading + row : row * leading + column);
        if (type == CUDA_R_32F)
            return static_cast<const float *>(data)[place];
        return (type == CUDA_R_16F ? float_from_half
                                   : float_from_bfloat)(static_cast<const uint16_t *>(data)[place]);
    }
};

} // namespace

cublasStatus_t cublasCreate(cublasHandle_t *handle)
{
    *handle = new cublasContext{};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle)
{
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t streamId)
{
    handle->stream = streamId;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t /*handle*/, void *workspace, size_t workspaceSizeInBytes)
{
    sim::require_device(workspace, workspaceSizeInBytes, "cuBLAS's workspace");
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusString(cublasStatus_t /*status*/)
{
    return "an unsupported value or parameter was passed to the function";
}

/* The manual's table of types allows an fp32 result from factors of one type, and the FAST kinds only for
 * fp32 factors. */
cublasStatus_t cublasGemmStridedBatchedEx_64(cublasHandle_t handle, cublasOperation_t transa,
                                             cublasOperation_t transb, int64_t m, int64_t n, int64_t k,
                                             const void *alpha, const void *A, cudaDataType Atype,
                                             int64_t lda, long long strideA, const void *B,
                                             cudaDataType Btype, int64_t ldb, long long strideB,
                                             const void *beta, void *C, cudaDataType Ctype, int64_t ldc,
                                             long long strideC, int64_t batchCount,
                                             cublasComputeType_t computeType, cublasGemmAlgo_t /*algo*/)
{
    operand a = {A, Atype, transa, m, k, lda, strideA}, b = {B, Btype, transb, k, n, ldb, strideB},
            c = {C, Ctype, CUBLAS_OP_N, m, n, ldc, strideC};
    if (!a.is_valid(batchCount) || !b.is_valid(batchCount) || !c.is_valid(batchCount))
        return CUBLAS_STATUS_INVALID_VALUE;
    if (Atype != Btype || Ctype != CUDA_R_32F || (computeType != CUBLAS_COMPUTE_32F && Atype != CUDA_R_32F))
        return CUBLAS_STATUS_NOT_SUPPORTED;

    cudaDataType factors = computeType == CUBLAS_COMPUTE_32F            ? CUDA_R_32F
                           : computeType == CUBLAS_COMPUTE_32F_FAST_16F ? CUDA_R_16F
                                                                        : CUDA_R_16BF;
    sim::enqueue(handle->stream,
                 [=, scale = *static_cast<const float *>(alpha), keep = *static_cast<const float *>(beta)] {
                     for (int64_t cell = 0; cell < batchCount * m * n; cell++) {
                         int64_t index = cell / (m * n), j = cell / m % n, i = cell % m;
                         double sum = 0;
                         for (int64_t p = 0; p < k; p++)
                             sum += static_cast<double>(round_to(factors, a.at(index, i, p))) *
                                    round_to(factors, b.at(index, p, j));
                         static_cast<float *>(C)[index * strideC + j * ldc + i] =
                             static_cast<float>(scale * sum + (keep == 0 ? 0 : keep * c.at(index, i, j)));
                     }
                     return true;
                 });
    return CUBLAS_STATUS_SUCCESS;
}
