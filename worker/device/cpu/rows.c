/* The row kernels of kernels.h. CMake builds this file once for each instruction set, and lets the compiler
 * contract, and reorder the sums that are marked. */
#include "base/floats.h"
#include "worker/device/cpu/kernels.h"
#include "worker/device/device.h"

#include <math.h>

/* Within two units in the last place, from e^-87 to e^87, and constant beyond. A vector library would be
 * called for each vector and spill every register; this is inlined. x = n ln 2 + r, and e^r is its Taylor
 * series. */
static inline float exponential(float x)
{
    const float to_whole = 0x1.8p23F, ln2_high = 0x1.62e4p-1F, ln2_low = 0x1.7f7d1cp-20F;
    x = x < -87 ? -87 : x;
    x = x > 87 ? 87 : x;
    float shifted = x * (float)M_LOG2E + to_whole, n = shifted - to_whole, r = x - n * ln2_high - n * ln2_low;
    float series =
        1 +
        r * (1 + r * (1 / 2.F +
                      r * (1 / 6.F + r * (1 / 24.F + r * (1 / 120.F + r * (1 / 720.F + r * (1 / 5040.F)))))));
    return series * float_from_bits((bits_of_float(shifted) + 127) << 23);
}

static float maximum(const float *values, size_t count)
{
    float highest = -INFINITY;
#pragma omp simd reduction(max : highest)
    for (size_t i = 0; i < count; i++)
        highest = values[i] > highest ? values[i] : highest;
    return highest;
}

static float softmax(float *out, const float *logits, size_t count, float scale, float weight)
{
    float highest = maximum(logits, count), total = 0;
#pragma omp simd reduction(+ : total)
    for (size_t i = 0; i < count; i++)
        total += out[i] = exponential((logits[i] - highest) * scale);

    float factor = weight / total;
    for (size_t i = 0; i < count; i++)
        out[i] *= factor;
    return total;
}

static void softmax_backward(float *restrict gradient, const float *restrict p, size_t count, float scale)
{
    float mean = 0;
#pragma omp simd reduction(+ : mean)
    for (size_t i = 0; i < count; i++)
        mean += p[i] * gradient[i];
    for (size_t i = 0; i < count; i++)
        gradient[i] = scale * p[i] * (gradient[i] - mean);
}

/* (1 + tanh(u)) / 2 is the logistic function of 2u. */
static inline float gelu_gate(float x)
{
    return 1 / (1 + exponential(-x * (GELU_LINEAR + GELU_CUBIC * x * x)));
}

static void gelu(float *out, const float *x, size_t count)
{
#pragma omp simd
    for (size_t i = 0; i < count; i++)
        out[i] = x[i] * gelu_gate(x[i]);
}

static void gelu_backward(float *restrict gradient, const float *restrict x, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        float gate = gelu_gate(x[i]);
        gradient[i] *= gate + gate * (1 - gate) * x[i] * (GELU_LINEAR + 3 * GELU_CUBIC * x[i] * x[i]);
    }
}

struct moments {
    float mean, inverse_deviation;
};

static inline struct moments moments_of(const float *x, size_t count)
{
    float sum = 0, squares = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < count; i++)
        sum += x[i];

    float mean = sum / (float)count;
#pragma omp simd reduction(+ : squares)
    for (size_t i = 0; i < count; i++)
        squares += (x[i] - mean) * (x[i] - mean);
    return (struct moments){mean, 1 / sqrtf(squares / (float)count + LAYER_NORM_EPSILON)};
}

static void layer_norm(float *out, const float *x, const float *gain, const float *bias, size_t count)
{
    struct moments of = moments_of(x, count);
#pragma omp simd
    for (size_t i = 0; i < count; i++)
        out[i] = (x[i] - of.mean) * of.inverse_deviation * gain[i] + bias[i];
}

static void layer_norm_backward(float *restrict x_gradient, float *restrict gain_gradient,
                                const float *out_gradient, const float *x, const float *gain, size_t count)
{
    struct moments of = moments_of(x, count);
    float shift = 0, stretch = 0;
#pragma omp simd reduction(+ : shift, stretch)
    for (size_t i = 0; i < count; i++) {
        float normed = (x[i] - of.mean) * of.inverse_deviation;
        gain_gradient[i] += out_gradient[i] * normed;
        shift += out_gradient[i] * gain[i];
        stretch += out_gradient[i] * gain[i] * normed;
    }

    shift /= (float)count;
    stretch *= of.inverse_deviation / (float)count;
    for (size_t i = 0; i < count; i++)
        x_gradient[i] +=
            (out_gradient[i] * gain[i] - shift - (x[i] - of.mean) * stretch) * of.inverse_deviation;
}

const struct row_kernels KERNEL_NAME(rows) = {softmax,    softmax_backward,   maximum, gelu, gelu_backward,
                                              layer_norm, layer_norm_backward};
