/* Records the first failure of a CUDA library's call, for the next download to report. */
#include "worker/device/cuda/cuda.h"

#include "base/memory.h"

struct cuda *cuda_of(struct device *device)
{
    return CONTAINER_OF(device, struct cuda, device);
}

/* Most errors concern one call, and cudaGetLastError clears them. A sticky one, such as an ECC error or an
 * illegal address, comes back from every later call of the process. */
static cudaError_t sticky_error(const struct cuda *cuda)
{
    cudaGetLastError();
    cudaError_t result = cudaStreamQuery(cuda->compute);
    return result == cudaErrorNotReady ? cudaSuccess : result;
}

bool cuda_fail(struct cuda *cuda, const char *doing, const char *reason)
{
    if (cuda->status != STATUS_OK)
        return false;

    cudaError_t sticky = sticky_error(cuda);
    cuda->status =
        error_set(&cuda->failure, sticky == cudaSuccess ? STATUS_FAILED : STATUS_DEVICE_FAULT, "%s: %s: %s",
                  cuda->device.name, doing, sticky == cudaSuccess ? reason : cudaGetErrorString(sticky));
    return false;
}

bool cuda_check(struct cuda *cuda, cudaError_t result, const char *doing)
{
    return result == cudaSuccess ? cuda->status == STATUS_OK
                                 : cuda_fail(cuda, doing, cudaGetErrorString(result));
}

bool cuda_check_blas(struct cuda *cuda, cublasStatus_t result, const char *doing)
{
    return result == CUBLAS_STATUS_SUCCESS ? cuda->status == STATUS_OK
                                           : cuda_fail(cuda, doing, cublasGetStatusString(result));
}

enum status cuda_status(const struct cuda *cuda, struct error *err)
{
    if (cuda->status != STATUS_OK)
        *err = cuda->failure;
    return cuda->status;
}

enum status cuda_check_device(struct device *device, struct error *err)
{
    struct cuda *cuda = cuda_of(device);
    cudaError_t sticky = sticky_error(cuda);
    if (sticky != cudaSuccess && cuda->status != STATUS_DEVICE_FAULT)
        cuda->status = error_set(&cuda->failure, STATUS_DEVICE_FAULT, "%s: %s", device->name,
                                 cudaGetErrorString(sticky));
    return cuda->status == STATUS_DEVICE_FAULT ? cuda_status(cuda, err) : STATUS_OK;
}
