/* Neighbouring elements of a row, moved in one access. A kernel that uses them is built for packs of PACK,
 * and for single elements in case a matrix is not aligned.
 *
 * Both 16-bit types are stored as `half_bits` and told apart at run time, which halves the kernels to build.
 * They are bound by memory, so the choice costs no time. */
#pragma once

#include "worker/device/cuda/block.cuh"

#include <string.h>

constexpr unsigned PACK = 8;
constexpr unsigned ALL_LANES = 0xFFFFFFFF;

using half_bits = uint16_t;

template <class T, unsigned N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) pack {
    T at[N];
};

template <unsigned N> using floats = pack<float, N>;

/* Whether every row starts on 16 bytes. */
inline bool has_aligned_rows(const troupe_matrix &matrix)
{
    return reinterpret_cast<size_t>(matrix.data) % 16 == 0 && (matrix.rows == 1 || matrix.stride % PACK == 0);
}

inline bool is_packed(const troupe_matrix &matrix)
{
    return has_aligned_rows(matrix) && matrix.columns % PACK == 0;
}

template <class T, unsigned N>
__device__ inline pack<T, N> &pack_at(const troupe_matrix &matrix, size_t row, size_t column)
{
    return *reinterpret_cast<pack<T, N> *>(static_cast<T *>(matrix.data) + row * matrix.stride + column);
}

template <unsigned N> __device__ inline floats<N> widen(floats<N> values, uint32_t /*type*/)
{
    return values;
}

template <unsigned N> __device__ inline floats<N> widen(pack<half_bits, N> halves, uint32_t type)
{
    floats<N> values;
    for (unsigned i = 0; i < N; i++) {
        float as_bfloat = __uint_as_float(static_cast<unsigned>(halves.at[i]) << 16),
              as_half = __half2float(__half_raw{halves.at[i]});
        values.at[i] = type == TROUPE_BFLOAT16 ? as_bfloat : as_half;
    }
    return values;
}

/* Two at a time, which is one instruction. */
template <unsigned N> __device__ inline pack<half_bits, N> narrow(floats<N> values, uint32_t type)
{
    pack<half_bits, N> halves;
    for (unsigned i = 0; i < N; i += 2) {
        unsigned next = i + 1 < N ? i + 1 : i;
        if (type == TROUPE_BFLOAT16) {
            __nv_bfloat162_raw pair = __floats2bfloat162_rn(values.at[i], values.at[next]);
            halves.at[i] = pair.x, halves.at[next] = pair.y;
        } else {
            __half2_raw pair = __floats2half2_rn(values.at[i], values.at[next]);
            halves.at[i] = pair.x, halves.at[next] = pair.y;
        }
    }
    return halves;
}

template <class T, unsigned N>
__device__ inline floats<N> load(const troupe_matrix &matrix, size_t row, size_t column)
{
    return widen(pack_at<T, N>(matrix, row, column), matrix.type);
}

/* nvcc may split an assignment into narrow stores. __stwb is an ordinary store that it cannot split. */
template <class T, unsigned N>
__device__ inline void store(const troupe_matrix &matrix, size_t row, size_t column, pack<T, N> values)
{
    pack<T, N> &place = pack_at<T, N>(matrix, row, column);
    if constexpr (sizeof values % sizeof(uint4) == 0) {
        uint4 words[sizeof values / sizeof(uint4)];
        memcpy(words, &values, sizeof values);
        for (unsigned i = 0; i < sizeof values / sizeof(uint4); i++)
            __stwb(reinterpret_cast<uint4 *>(&place) + i, words[i]);
    } else {
        place = values;
    }
}

template <unsigned N>
__device__ inline void store_narrow(const troupe_matrix &matrix, size_t row, size_t column, floats<N> values)
{
    store(matrix, row, column, narrow(values, matrix.type));
}

template <unsigned N> __device__ inline void operator+=(floats<N> &sum, floats<N> values)
{
    for (unsigned i = 0; i < N; i++)
        sum.at[i] += values.at[i];
}

/* Every lane of the warp calls it, and gets the same sum. */
__device__ inline float sum_over_lanes(float value)
{
    for (unsigned distance = LANES / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}
