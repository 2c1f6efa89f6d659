/* Column-major products, as cuBLAS's manual defines them. */
#include "tests/gpu/sim/sim.h"

#include <cublas_v2.h>

struct cublasContext {
    cudaStream_t stream;
};

namespace
{

/* op(matrix), which is `rows` by `columns`. */
struct operand {
    const float *data;
    cublasOperation_t operation;
    int64_t rows, columns, leading;

    bool is_valid() const
    {
        int64_t height = operation == CUBLAS_OP_N ? rows : columns, width = rows + columns - height;
        sim::require_device(data, static_cast<size_t>((width - 1) * leading + height) * sizeof(float),
                            "a matrix for cuBLAS");
        return leading >= height;
    }

    double at(int64_t row, int64_t column) const
    {
        return operation == CUBLAS_OP_N ? data[column * leading + row] : data[row * leading + column];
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

cublasStatus_t cublasSgemm_64(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb,
                              int64_t m, int64_t n, int64_t k, const float *alpha, const float *A,
                              int64_t lda, const float *B, int64_t ldb, const float *beta, float *C,
                              int64_t ldc)
{
    operand a = {A, transa, m, k, lda}, b = {B, transb, k, n, ldb}, c = {C, CUBLAS_OP_N, m, n, ldc};
    if (!a.is_valid() || !b.is_valid() || !c.is_valid())
        return CUBLAS_STATUS_INVALID_VALUE;

    sim::enqueue(handle->stream, [=, scale = *alpha, keep = *beta] {
        for (int64_t j = 0; j < n; j++) {
            for (int64_t i = 0; i < m; i++) {
                double sum = 0;
                for (int64_t p = 0; p < k; p++)
                    sum += a.at(i, p) * b.at(p, j);
                C[j * ldc + i] = static_cast<float>(scale * sum + (keep == 0 ? 0 : keep * c.at(i, j)));
            }
        }
        return true;
    });
    return CUBLAS_STATUS_SUCCESS;
}
