/* What the kernels share: their launch, and sums over a whole grid.
 *
 * A kernel takes one struct, which has no padding, and is launched without <<< >>>. That lets
 * tests/gpu/sim run this same source, and check its pointers. */
#pragma once

#include "base/numbers.h"
#include "worker/device/cuda/kernels.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>
#include <stdint.h>

constexpr unsigned THREADS = 256; /* in every block */

template <class Task> cudaError_t launch(void (*kernel)(Task), dim3 blocks, launcher on, const Task &task)
{
    cudaLaunchConfig_t config = {};
    config.gridDim = blocks;
    config.blockDim = dim3(THREADS);
    config.stream = on.stream;
    return cudaLaunchKernelEx(&config, kernel, task);
}

/* At least one, and at most `most`: kernels stride over what is left. */
inline unsigned blocks_for(size_t count, size_t each, size_t most)
{
    return static_cast<unsigned>(size_max(1, size_min(divide_up(count, each), most)));
}

__device__ inline size_t thread_in_grid()
{
    return static_cast<size_t>(blockIdx.x) * THREADS + threadIdx.x;
}

__device__ inline size_t threads_in_grid()
{
    return static_cast<size_t>(gridDim.x) * THREADS;
}

__device__ inline bool is_vector_aligned(const void *address)
{
    return reinterpret_cast<size_t>(address) % sizeof(float4) == 0;
}

/* A warp's threads, and a block's warps. */
constexpr unsigned LANES = 32, WARPS = THREADS / LANES;

__device__ inline float *row_of(const troupe_matrix &matrix, size_t row)
{
    return static_cast<float *>(matrix.data) + row * matrix.stride;
}

/* Of a matrix that may be 16-bit. */
__device__ inline float element_of(const troupe_matrix &matrix, size_t row, size_t column)
{
    size_t at = row * matrix.stride + column;
    if (matrix.type == TROUPE_FLOAT32)
        return static_cast<const float *>(matrix.data)[at];
    return matrix.type == TROUPE_BFLOAT16
               ? __bfloat162float(static_cast<const __nv_bfloat16 *>(matrix.data)[at])
               : __half2float(static_cast<const __half *>(matrix.data)[at]);
}

/* A thread has one column, and strides down it. */
inline dim3 blocks_over(const troupe_matrix &matrix)
{
    return {blocks_for(matrix.columns, THREADS, SIZE_MAX), blocks_for(matrix.rows, 4, 65535)};
}

struct pair_task {
    troupe_matrix out, in;
};

/* Every thread of the block calls it, and gets both sums over its warp, or with `takes_highest` the
 * highest. */
template <bool takes_highest = false> __device__ inline float2 warp_sum(float2 value)
{
    __shared__ float2 parts[THREADS];
    __syncthreads(); /* the last call's readers are done */
    parts[threadIdx.x] = value;
    __syncthreads();

    const float2 *warp = parts + threadIdx.x / LANES * LANES;
    value = warp[0];
    for (unsigned lane = 1; lane < LANES; lane++)
        value = {takes_highest ? fmaxf(value.x, warp[lane].x) : value.x + warp[lane].x,
                 value.y + warp[lane].y};
    return value;
}

/* Every thread of the block calls it, and only thread 0 gets the sum. */
__device__ inline double2 block_sum(double2 value)
{
    constexpr unsigned FAN = 16;
    static_assert(FAN * FAN == THREADS, "two rounds cover the block");
    __shared__ double2 values[THREADS];

    values[threadIdx.x] = value;
    for (unsigned stride = FAN; stride > 0; stride /= FAN) {
        __syncthreads();
        if (threadIdx.x < stride) {
            for (unsigned i = 1; i < FAN; i++) {
                value.x += values[threadIdx.x + i * stride].x;
                value.y += values[threadIdx.x + i * stride].y;
            }
            values[threadIdx.x] = value;
        }
    }
    return value;
}

/* Every thread of the grid calls it. Adds the sums of `value` to *first and, unless null, *second. The block
 * that finishes last adds up the others' parts in a fixed order, which atomic adds would not keep. */
__device__ inline void grid_sum(double2 value, block_sums *sums, double *first, double *second)
{
    __shared__ bool is_last;
    value = block_sum(value);
    if (threadIdx.x == 0) {
        sums->parts[blockIdx.x][0] = value.x;
        sums->parts[blockIdx.x][1] = value.y;
        __threadfence(); /* our part must be visible before our count is */
        is_last = atomicInc(&sums->finished, gridDim.x - 1) == gridDim.x - 1; /* and wraps to 0 */
        __threadfence();
    }
    __syncthreads();
    if (!is_last)
        return;

    value = {0, 0};
    for (unsigned block = threadIdx.x; block < gridDim.x; block += THREADS) {
        const volatile double *part = sums->parts[block];
        value.x += part[0];
        value.y += part[1];
    }
    value = block_sum(value);
    if (threadIdx.x == 0)
        *first += value.x;
    if (threadIdx.x == 0 && second)
        *second += value.y;
}
