/* What nvcc would give a .cu file. CMake includes it ahead of each. */
#pragma once

#include "tests/gpu/sim/sim.h"

#undef __shared__
#undef __grid_constant__
#undef __launch_bounds__
#define __shared__ static /* blocks run one after another */
#define __grid_constant__
#define __launch_bounds__(...)

extern uint3 threadIdx, blockIdx;
extern dim3 gridDim;

void __syncthreads();

/* grid.cc: every lane of the warp posts a word, and then sees all 32. */
const unsigned *exchange_in_warp(unsigned mask, unsigned word);

template <class T> T __shfl_xor_sync(unsigned mask, T value, unsigned distance)
{
    static_assert(sizeof value == sizeof(unsigned), "a shuffle moves one word");
    unsigned word;
    __builtin_memcpy(&word, &value, sizeof word);
    __builtin_memcpy(&value, exchange_in_warp(mask, word) + ((threadIdx.x ^ distance) & 31), sizeof value);
    return value;
}

inline unsigned __ballot_sync(unsigned mask, bool vote)
{
    const unsigned *votes = exchange_in_warp(mask, vote);
    unsigned bits = 0;
    for (unsigned lane = 0; lane < 32; lane++)
        bits |= votes[lane] << lane;
    return bits;
}

inline int __ffs(int bits)
{
    return __builtin_ffs(bits);
}

inline void __stwb(uint4 *address, uint4 value)
{
    *address = value;
}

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

inline float __uint_as_float(unsigned bits)
{
    float value;
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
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
