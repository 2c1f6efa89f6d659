/* What nvcc would give a .cu file. CMake includes it ahead of each. */
#pragma once

#include "tests/gpu/sim/sim.h"

#undef __shared__
#undef __grid_constant__
#define __shared__ static /* blocks run one after another */
#define __grid_constant__

extern uint3 threadIdx, blockIdx;
extern dim3 gridDim;

void __syncthreads();

inline void __threadfence()
{
}

inline unsigned atomicInc(unsigned *address, unsigned limit)
{
    unsigned old = *address;
    *address = old >= limit ? 0 : old + 1;
    return old;
}

inline void atomicAdd(double *address, double value)
{
    *address += value;
}

inline unsigned __float_as_uint(float value)
{
    unsigned bits;
    __builtin_memcpy(&bits, &value, sizeof bits);
    return bits;
}

template <class Task>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Task), const Task &task)
{
    static_assert(sizeof task <= 4096, "a kernel's parameters are limited");
    dim3 blocks = config->gridDim, threads = config->blockDim;
    if (blocks.x == 0 || blocks.y == 0 || blocks.y > 65535 || threads.x > 1024)
        return cudaErrorInvalidConfiguration;

    sim::require_no_host_pointer(&task, sizeof task);
    sim::enqueue(config->stream, [=] {
        sim::run_grid(blocks, threads, [&] { kernel(task); });
        return true;
    });
    return cudaSuccess;
}
