/* Column-major products, as cuBLAS's manual defines them. */
#include "tests/gpu/sim/elements.h"

#include <cublas_v2.h>

struct cublasContext {
    cudaStream_t stream;
};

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

/* The manual's table of types wants factors of one type and a result of that type or fp32, and allows the
 * FAST kinds only for fp32 factors. */
cublasStatus_t cublasGemmStridedBatchedEx_64(cublasHandle_t handle, cublasOperation_t transa,
                                             cublasOperation_t transb, int64_t m, int64_t n, int64_t k,
                                             const void *alpha, const void *A, cudaDataType Atype,
                                             int64_t lda, long long strideA, const void *B,
                                             cudaDataType Btype, int64_t ldb, long long strideB,
                                             const void *beta, void *C, cudaDataType Ctype, int64_t ldc,
                                             long long strideC, int64_t batchCount,
                                             cublasComputeType_t computeType, cublasGemmAlgo_t /*algo*/)
{
    sim::operand a = {A, Atype, transa != CUBLAS_OP_N, m, k, lda, strideA},
                 b = {B, Btype, transb != CUBLAS_OP_N, k, n, ldb, strideB},
                 c = {C, Ctype, false, m, n, ldc, strideC};
    if (!a.is_valid(batchCount) || !b.is_valid(batchCount) || !c.is_valid(batchCount))
        return CUBLAS_STATUS_INVALID_VALUE;
    if (Atype != Btype || (Ctype != CUDA_R_32F && Ctype != Atype) ||
        (computeType != CUBLAS_COMPUTE_32F && Atype != CUDA_R_32F))
        return CUBLAS_STATUS_NOT_SUPPORTED;

    cudaDataType factors = computeType == CUBLAS_COMPUTE_32F            ? CUDA_R_32F
                           : computeType == CUBLAS_COMPUTE_32F_FAST_16F ? CUDA_R_16F
                                                                        : CUDA_R_16BF;
    sim::enqueue(handle->stream, [=, scale = *static_cast<const float *>(alpha),
                                  keep = *static_cast<const float *>(beta)] {
        for (int64_t cell = 0; cell < batchCount * m * n; cell++) {
            int64_t index = cell / (m * n), j = cell / m % n, i = cell % m;
            c.set(index, i, j,
                  scale * sim::dot(a, b, factors, index, i, j) + (keep == 0 ? 0 : keep * c.at(index, i, j)));
        }
        return true;
    });
    return CUBLAS_STATUS_SUCCESS;
}
