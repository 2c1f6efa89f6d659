/* The kernels of kernels.h. CMake builds this file once for each instruction set, naming it in SET.
 *
 * They are plain loops that the compiler vectorises. With no contraction into fused multiply-adds and
 * no reassociation, an element gets the same bits in a vector body and in its tail, in every set. */
#include "base/floats.h"
#include "base/numbers.h"
#include "worker/device/cpu/kernels.h"
#include "worker/device/device.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

enum { LANES = 64, BLOCK = 1024 };

/* Lines that another core holds take too long to come for the processor's own prefetching, which also
 * stops at every page. So a sum goes in runs, and asks for a later run's lines. */
enum { RUN = 128, AHEAD = 512 };

static void add(float *restrict total, const float *restrict values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        total[i] += values[i];
}

/* It goes from the nearer end, so that a weight of 1 gives `from` exactly. */
static void lerp(float *restrict to, const float *restrict from, size_t count, float weight)
{
    for (size_t i = 0; weight < 0.5F && i < count; i++)
        to[i] += weight * (from[i] - to[i]);
    for (size_t i = 0; weight >= 0.5F && i < count; i++)
        to[i] = from[i] - (1 - weight) * (from[i] - to[i]);
}

static void add_two(float *out, const float *a, const float *b, size_t count)
{
    for (size_t at = 0; at < count; at += RUN) {
        for (size_t line = at + AHEAD; line < at + AHEAD + RUN; line += CACHE_LINE) {
            __builtin_prefetch(a + line);
            __builtin_prefetch(b + line);
        }
        size_t end = size_min(at + RUN, count);
#pragma omp simd /* `out` may be `a` or `b`, but never overlaps either in part */
        for (size_t i = at; i < end; i++)
            out[i] = a[i] + b[i];
    }
}

static void sum(float *out, const float *const *sources, size_t source_count, size_t count)
{
    if (source_count == 1) {
        memmove(out, sources[0], count * sizeof *out);
        return;
    }

    for (size_t at = 0; at < count; at += BLOCK) {
        _Alignas(64) float partial[BLOCK];
        const float *so_far = sources[0] + at;
        for (size_t source = 1; source < source_count; source++, so_far = partial)
            add_two(source + 1 == source_count ? out + at : partial, so_far, sources[source] + at,
                    size_min(BLOCK, count - at));
    }
}

/* Short runs in single precision, and their sums in double. */
static double sum_squares(const float *values, size_t count)
{
    double totals[LANES] = {0};
    size_t at = 0;
    for (; at + BLOCK <= count; at += BLOCK) {
        float lanes[LANES] = {0};
        for (size_t i = at; i < at + BLOCK; i += LANES)
            for (size_t lane = 0; lane < LANES; lane++)
                lanes[lane] += values[i + lane] * values[i + lane];
        for (size_t lane = 0; lane < LANES; lane++)
            totals[lane] += lanes[lane];
    }

    double total = 0;
    for (size_t lane = 0; lane < LANES; lane++)
        total += totals[lane];
    for (; at < count; at++)
        total += (double)values[at] * values[at];
    return total;
}

static float block_squares(const float *values)
{
    float lanes[LANES] = {0};
    for (size_t i = 0; i < SQUARES_BLOCK; i += LANES)
        for (size_t lane = 0; lane < LANES; lane++)
            lanes[lane] += values[i + lane] * values[i + lane];
#pragma GCC unroll 6
    for (size_t half = LANES / 2; half > 0; half /= 2)
        for (size_t lane = 0; lane < half; lane++)
            lanes[lane] += lanes[lane + half];
    return lanes[0];
}

/* Inlined with a constant `kind`, which leaves a loop without branches. */
__attribute__((always_inline)) static inline void update_as(enum update_kind kind, struct update_rule rule,
                                                            struct update_span span, struct range run,
                                                            float *out)
{
#pragma omp simd
    for (size_t i = run.first; i < run.first + run.count; i++) {
        float p = span.parameters[i], g = span.gradient[i] * rule.scale + 0.0F;
        g = g < rule.clamp ? g : rule.clamp;
        g = g > -rule.clamp ? g : -rule.clamp;
        g += span.l2 * p;

        float step = g;
        if (kind == UPDATE_ADAM) {
            float m = span.first_moment[i] + rule.one_minus_beta1 * (g - span.first_moment[i]);
            float v = rule.beta2 * span.second_moment[i] + rule.one_minus_beta2 * g * g;
            span.first_moment[i] = m;
            span.second_moment[i] = v;
            step = m / (sqrtf(v) * span.correction + rule.eps);
        } else if (kind != UPDATE_SGD) {
            float m = rule.momentum * span.first_moment[i] + g;
            span.first_moment[i] = m;
            step = kind == UPDATE_NESTEROV ? g + rule.momentum * m : m;
        }
        out[i - run.first] = p * span.shrink - span.rate * step;
    }
}

/* An ordinary store must first take its line away from every core that has read it, which between two
 * chiplets made the update three times as slow. A streaming store does not wait for that. */
static void store_streaming(float *to, const float *from, size_t count)
{
#if defined(__x86_64__)
    if (count == RUN) {
        for (size_t i = 0; i < RUN; i += 4)
            _mm_stream_ps(to + i, _mm_load_ps(from + i));
        return;
    }
#endif
    memcpy(to, from, count * sizeof *to);
}

static void update(const struct update_rule *shared_rule, const struct update_span *shared_span,
                   bool others_read)
{
    struct update_rule rule = *shared_rule; /* copies, which no store can alias */
    struct update_span span = *shared_span;

    /* The first run ends at a cache line, so that the others begin at one. */
    struct range run = {0, RUN - (uintptr_t)span.parameters / sizeof(float) % CACHE_LINE};
    for (; run.first < span.count; run = (struct range){run.first + run.count, RUN}) {
        run.count = size_min(run.count, span.count - run.first);
        _Alignas(64) float buffer[RUN];
        float *out = others_read ? buffer : span.parameters + run.first;

        if (rule.kind == UPDATE_ADAM)
            update_as(UPDATE_ADAM, rule, span, run, out);
        else if (rule.kind == UPDATE_NESTEROV)
            update_as(UPDATE_NESTEROV, rule, span, run, out);
        else if (rule.kind == UPDATE_MOMENTUM)
            update_as(UPDATE_MOMENTUM, rule, span, run, out);
        else
            update_as(UPDATE_SGD, rule, span, run, out);
        if (others_read)
            store_streaming(span.parameters + run.first, buffer, run.count);
    }
#if defined(__x86_64__)
    _mm_sfence();
#endif
}

static void add_bias(float *restrict row, const float *restrict bias, size_t count, bool relu)
{
    float floor = relu ? 0 : -INFINITY;
    for (size_t i = 0; i < count; i++) {
        float value = row[i] + bias[i];
        row[i] = value < floor ? floor : value; /* keeps a NaN, for the vote to find */
    }
}

static void relu_backward(float *gradient, const float *output, size_t count)
{
#pragma omp simd
    for (size_t i = 0; i < count; i++) {
        float value = gradient[i];
        gradient[i] = output[i] > 0 ? value : 0;
    }
}

static void narrow(uint16_t *restrict to, const float *restrict from, size_t count, uint32_t type)
{
    for (size_t i = 0; type == TROUPE_BFLOAT16 && i < count; i++)
        to[i] = bfloat_from_float(from[i]);
    for (size_t i = 0; type == TROUPE_FLOAT16 && i < count; i++)
        to[i] = half_from_float(from[i]);
}

static void widen(float *restrict to, const uint16_t *restrict from, size_t count, uint32_t type)
{
    for (size_t i = 0; type == TROUPE_BFLOAT16 && i < count; i++)
        to[i] = float_from_bfloat(from[i]);
    for (size_t i = 0; type == TROUPE_FLOAT16 && i < count; i++)
        to[i] = float_from_half(from[i]);
}

#define QUOTE(word) #word
#define NAME(set) QUOTE(set)

const struct kernel_set KERNEL_NAME(kernels) = {
    .name = NAME(SET),
    .sum = sum,
    .sum_squares = sum_squares,
    .block_squares = block_squares,
    .update = update,
    .add_bias = add_bias,
    .relu_backward = relu_backward,
    .add = add,
    .lerp = lerp,
    .narrow = narrow,
    .widen = widen,
    .rows = &KERNEL_NAME(rows),
#ifdef HAS_THIN_MATMUL
    .thin_matmul = KERNEL_NAME(thin_matmul),
#endif
};
