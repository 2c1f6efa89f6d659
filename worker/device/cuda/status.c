/* Records the first failure of a CUDA or cuBLAS call, for the next download to report. */
#include "worker/device/cuda/cuda.h"

#include "base/memory.h"

struct cuda *cuda_of(struct device *device)
{
    return CONTAINER_OF(device, struct cuda, device);
}

bool cuda_check(struct cuda *cuda, cudaError_t result, const char *doing)
{
    if (result != cudaSuccess && cuda->status == STATUS_OK)
        cuda->status = error_set(&cuda->failure, STATUS_FAILED, "%s: %s: %s", cuda->device.name, doing,
                                 cudaGetErrorString(result));
    return cuda->status == STATUS_OK;
}

bool cuda_check_blas(struct cuda *cuda, cublasStatus_t result, const char *doing)
{
    if (result != CUBLAS_STATUS_SUCCESS && cuda->status == STATUS_OK)
        cuda->status = error_set(&cuda->failure, STATUS_FAILED, "%s: %s: %s", cuda->device.name, doing,
                                 cublasGetStatusString(result));
    return cuda->status == STATUS_OK;
}

enum status cuda_status(const struct cuda *cuda, struct error *err)
{
    if (cuda->status != STATUS_OK)
        *err = cuda->failure;
    return cuda->status;
}
