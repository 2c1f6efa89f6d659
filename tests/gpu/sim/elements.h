/* Numbers and column-major matrices in device memory, as the simulated libraries see them. */
#pragma once

#include "tests/gpu/sim/sim.h"

#include "base/floats.h"

#include <library_types.h>

namespace sim
{

inline size_t size_of(cudaDataType type)
{
    return type == CUDA_R_32F ? 4 : 2;
}

inline float read(const void *data, cudaDataType type, int64_t place)
{
    if (type == CUDA_R_32F)
        return static_cast<const float *>(data)[place];
    uint16_t bits = static_cast<const uint16_t *>(data)[place];
    return type == CUDA_R_16F ? float_from_half(bits) : float_from_bfloat(bits);
}

inline void write(void *data, cudaDataType type, int64_t place, float value)
{
    if (type == CUDA_R_32F)
        static_cast<float *>(data)[place] = value;
    else
        static_cast<uint16_t *>(data)[place] =
            type == CUDA_R_16F ? half_from_float(value) : bfloat_from_float(value);
}

inline float round_to(cudaDataType type, float value)
{
    return type == CUDA_R_32F   ? value
           : type == CUDA_R_16F ? float_from_half(half_from_float(value))
                                : float_from_bfloat(bfloat_from_float(value));
}

/* op(matrix), which is `rows` by `columns`, for each of a batch. */
struct operand {
    const void *data;
    cudaDataType type;
    bool is_transposed;
    int64_t rows, columns, leading, step;

    int64_t place(int64_t index, int64_t row, int64_t column) const
    {
        return index * step + (is_transposed ? row * leading + column : column * leading + row);
    }

    bool is_valid(int64_t count) const
    {
        auto elements = static_cast<size_t>(place(count - 1, rows - 1, columns - 1) + 1);
        require_device(data, elements * size_of(type), "a matrix for cuBLAS");
        return leading >= (is_transposed ? columns : rows);
    }

    float at(int64_t index, int64_t row, int64_t column) const
    {
        return read(data, type, place(index, row, column));
    }

    void set(int64_t index, int64_t row, int64_t column, double value) const
    {
        write(const_cast<void *>(data), type, place(index, row, column), static_cast<float>(value));
    }
};

/* One element of a b, with the factors rounded to that type. */
inline double dot(const operand &a, const operand &b, cudaDataType factors, int64_t index, int64_t row,
                  int64_t column)
{
    double sum = 0;
    for (int64_t p = 0; p < a.columns; p++)
        sum += static_cast<double>(round_to(factors, a.at(index, row, p))) *
               round_to(factors, b.at(index, p, column));
    return sum;
}

} // namespace sim
