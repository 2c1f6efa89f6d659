/* The driver and its GPUs. */
#include "tests/gpu/sim/sim.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string>
#include <vector>

namespace
{

/* As CUDA reads CUDA_VISIBLE_DEVICES: up to the first entry that names nothing, one MIG instance at most, and
 * none if one is repeated. */
std::vector<long> visible_gpus()
{
    const char *variable = getenv("CUDA_VISIBLE_DEVICES");
    std::istringstream entries(variable ? variable : "0,1,2,3,4,5,6,7");
    std::vector<long> gpus;
    for (std::string entry; std::getline(entries >> std::ws, entry, ',');) {
        bool is_mig = entry.rfind("MIG-", 0) == 0, is_uuid = is_mig || entry.rfind("GPU-", 0) == 0;
        long gpu = entry.size() > (is_uuid ? 4 : 0) ? entry[is_uuid ? 4 : 0] - '0' : -1;
        if (gpu < 0 || gpu >= sim::setting("SIM_GPUS", 4) || (is_mig && !gpus.empty()))
            break;
        if (std::find(gpus.begin(), gpus.end(), gpu) != gpus.end())
            return {};
        gpus.push_back(gpu);
    }
    return gpus;
}

} // namespace

cudaError_t cudaDriverGetVersion(int *driverVersion)
{
    *driverVersion = static_cast<int>(sim::setting("SIM_DRIVER", CUDART_VERSION));
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    if (sim::setting("SIM_DRIVER", CUDART_VERSION) / 1000 < CUDART_VERSION / 1000)
        return cudaErrorInsufficientDriver; /* and the count is not written */
    *count = static_cast<int>(visible_gpus().size());
    return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int device)
{
    return static_cast<size_t>(device) < visible_gpus().size() ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *prop, int device)
{
    size_t free_bytes;
    snprintf(prop->name, sizeof prop->name, "Simulated GPU %ld",
             visible_gpus().at(static_cast<size_t>(device)));
    prop->major = static_cast<int>(sim::setting("SIM_MAJOR", 9));
    return cudaMemGetInfo(&free_bytes, &prop->totalGlobalMem);
}
