/* What the CUDA module exports. */
#include "base/version.h"
#include "worker/device/cuda/cuda.h"
#include "worker/device/gpu.h"

#include <stdio.h>

static enum status explain_driver(cudaError_t result, struct error *err)
{
    int driver = 0; /* as it stays when there is none */
    cudaDriverGetVersion(&driver);
    if (driver == 0 || result == cudaErrorStubLibrary)
        return error_set(err, STATUS_INVALID, "no NVIDIA driver is installed");
    if (result == cudaErrorInsufficientDriver)
        return error_set(
            err, STATUS_INVALID,
            "the NVIDIA driver is too old: it supports CUDA %d.%d, and this build needs CUDA %d; "
            "update the driver, or use a PyTorch or a toolkit for an older CUDA",
            driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    return error_set(err, STATUS_INVALID,
                     "CUDA does not start: %s; check the driver and CUDA_VISIBLE_DEVICES",
                     cudaGetErrorString(result));
}

static enum status enumerate(struct gpus *out, struct error *err)
{
    int count = 0;
    cudaError_t result = cudaGetDeviceCount(&count);
    if (result == cudaErrorNoDevice)
        return STATUS_OK;

    for (int i = 0; result == cudaSuccess && i < count && i < MAX_GPUS; i++) {
        struct cudaDeviceProp properties = {0};
        result = cudaGetDeviceProperties(&properties, i);
        if (result == cudaSuccess && 10 * properties.major + properties.minor < MIN_ARCHITECTURE)
            return error_set(err, STATUS_INVALID,
                             "%.95s has compute capability %d.%d, and this build needs %d.%d; hide it with "
                             "CUDA_VISIBLE_DEVICES, or build with TROUPE_CUDA_ARCHITECTURES=%d%d",
                             properties.name, properties.major, properties.minor, MIN_ARCHITECTURE / 10,
                             MIN_ARCHITECTURE % 10, properties.major, properties.minor);

        struct gpu *gpu = &out->items[out->count++];
        snprintf(gpu->name, sizeof gpu->name, "%.95s", properties.name);
        gpu->memory = properties.totalGlobalMem;
    }
    return result == cudaSuccess ? STATUS_OK : explain_driver(result, err);
}

__attribute__((visibility("default")))
const struct gpu_module troupe_gpu_module = {TROUPE_VERSION, &cuda_device, &nccl_backend, enumerate};
