/* Kernels over flat buffers: the optimizer's step, and what leads up to it. All are bound by memory, so
 * they move four floats at a time wherever addresses allow. */
#include "worker/device/cuda/pack.cuh"

namespace
{

constexpr unsigned SPANS_PER_LAUNCH = 48; /* which fit the 4 KiB of a kernel's parameters */
constexpr size_t PER_THREAD = 4, PER_BLOCK = PER_THREAD * THREADS;

struct update_task {
    update_rule rule;
    update_span spans[SPANS_PER_LAUNCH];
    unsigned ends[SPANS_PER_LAUNCH]; /* of each span's blocks */
};

template <update_kind kind>
__device__ inline void update_one(const update_rule &rule, const update_span &span, float &p, float g,
                                  float &m, float &v)
{
    g = fmaxf(fminf(g * rule.scale + 0.0F, rule.clamp), -rule.clamp) + span.l2 * p;
    float step = g;
    if (kind == UPDATE_ADAM) {
        m += rule.one_minus_beta1 * (g - m);
        v = rule.beta2 * v + rule.one_minus_beta2 * g * g;
        step = m / (sqrtf(v) * span.correction + rule.eps);
    } else if (kind != UPDATE_SGD) {
        m = rule.momentum * m + g;
        step = kind == UPDATE_NESTEROV ? g + rule.momentum * m : m;
    }
    p = p * span.shrink - span.rate * step;
}

__device__ inline float4 &vector_at(const float *array, size_t at)
{
    return *reinterpret_cast<float4 *>(const_cast<float *>(array) + at);
}

template <unsigned N>
__device__ inline void store_rounded(const update_rule &rule, const update_span &span, size_t at,
                                     floats<N> values)
{
    *reinterpret_cast<pack<half_bits, N> *>(static_cast<half_bits *>(span.rounded) + at) =
        narrow(values, static_cast<uint32_t>(rule.rounded_type));
}

/* The two ways to update from `at` on. A moment that the rule lacks is neither read nor written. */
template <update_kind kind>
__device__ inline void update_four(const update_rule &rule, const update_span &span, size_t at)
{
    float4 p = vector_at(span.parameters, at), g = vector_at(span.gradient, at), zero = {0, 0, 0, 0};
    float4 m = kind != UPDATE_SGD ? vector_at(span.first_moment, at) : zero;
    float4 v = kind == UPDATE_ADAM ? vector_at(span.second_moment, at) : zero;
    update_one<kind>(rule, span, p.x, g.x, m.x, v.x);
    update_one<kind>(rule, span, p.y, g.y, m.y, v.y);
    update_one<kind>(rule, span, p.z, g.z, m.z, v.z);
    update_one<kind>(rule, span, p.w, g.w, m.w, v.w);

    vector_at(span.parameters, at) = p;
    if (span.rounded)
        store_rounded<4>(rule, span, at, {{p.x, p.y, p.z, p.w}});
    if (kind != UPDATE_SGD)
        vector_at(span.first_moment, at) = m;
    if (kind == UPDATE_ADAM)
        vector_at(span.second_moment, at) = v;
}

template <update_kind kind>
__device__ inline void update_singly(const update_rule &rule, const update_span &span, size_t at)
{
    float unused = 0;
    for (size_t i = at; i < at + PER_THREAD && i < span.count; i++) {
        update_one<kind>(rule, span, span.parameters[i], span.gradient[i],
                         kind != UPDATE_SGD ? span.first_moment[i] : unused,
                         kind == UPDATE_ADAM ? span.second_moment[i] : unused);
        if (span.rounded)
            store_rounded<1>(rule, span, i, {{span.parameters[i]}});
    }
}

/* Unscales, clips and updates. A block serves one span. */
template <update_kind kind> __global__ void update(const __grid_constant__ update_task task)
{
    unsigned index = 0;
    while (blockIdx.x >= task.ends[index])
        index++;
    const update_span span = task.spans[index];
    size_t at = (blockIdx.x - (index ? task.ends[index - 1] : 0)) * PER_BLOCK + threadIdx.x * PER_THREAD;

    if (at + PER_THREAD <= span.count && is_vector_aligned(span.parameters) &&
        is_vector_aligned(span.gradient) && is_vector_aligned(span.first_moment) &&
        is_vector_aligned(span.second_moment) &&
        reinterpret_cast<size_t>(span.rounded) % sizeof(pack<half_bits, PER_THREAD>) == 0)
        update_four<kind>(task.rule, span, at);
    else
        update_singly<kind>(task.rule, span, at);
}

struct add_task {
    float *total;
    const float *values;
    size_t count;
};

__global__ void add(add_task task)
{
    size_t at = thread_in_grid() * PER_THREAD;
    if (at + PER_THREAD <= task.count && is_vector_aligned(task.total) && is_vector_aligned(task.values)) {
        float4 a = vector_at(task.total, at), b = vector_at(task.values, at);
        vector_at(task.total, at) = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
        return;
    }
    for (size_t i = at; i < at + PER_THREAD && i < task.count; i++)
        task.total[i] += task.values[i];
}

struct lerp_task {
    float *to;
    troupe_matrix from;
    double weight; /* this wide so that there is no padding */
};

/* A block's threads read neighbouring elements, whatever their type and alignment. */
__global__ void interpolate(lerp_task task)
{
    auto weight = static_cast<float>(task.weight);
    for (size_t i = thread_in_grid(); i < task.from.columns; i += threads_in_grid()) {
        float from = element_of(task.from, 0, i), gap = from - task.to[i];
        task.to[i] = weight < 0.5F ? task.to[i] + weight * gap : from - (1 - weight) * gap;
    }
}

struct squares_task {
    double *total;
    const float *values;
    size_t count;
    block_sums *sums;
};

__global__ void add_squares(squares_task task)
{
    double total = 0;
    for (size_t at = thread_in_grid() * PER_THREAD; at < task.count; at += threads_in_grid() * PER_THREAD) {
        if (at + PER_THREAD <= task.count && is_vector_aligned(task.values)) {
            float4 v = vector_at(task.values, at);
            total += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
            continue;
        }
        for (size_t i = at; i < at + PER_THREAD && i < task.count; i++)
            total += task.values[i] * task.values[i];
    }
    grid_sum({total, 0}, task.sums, task.total, nullptr);
}

struct bins_task {
    double *bins;
    const float *values;
};

/* These additions are exact, so their order does not matter. */
__global__ void bin_squares(bins_task task)
{
    static_assert(PER_BLOCK == SQUARES_BLOCK, "a block of threads has a block of values");
    float4 v = vector_at(task.values, thread_in_grid() * PER_THREAD);
    auto sum = static_cast<float>(block_sum({v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w, 0}).x);
    if (threadIdx.x == 0)
        atomicAdd(&task.bins[(__float_as_uint(sum) >> SQUARES_BIN_SHIFT) % SQUARES_BINS],
                  static_cast<double>(sum));
}

} // namespace

cudaError_t launch_update(launcher on, const update_rule *rule, const update_span *spans, size_t count)
{
    static void (*const kernels[])(update_task) = {update<UPDATE_SGD>, update<UPDATE_MOMENTUM>,
                                                   update<UPDATE_NESTEROV>, update<UPDATE_ADAM>};
    cudaError_t result = cudaSuccess;
    for (size_t first = 0; first < count && result == cudaSuccess; first += SPANS_PER_LAUNCH) {
        update_task task = {*rule, {}, {}};
        unsigned blocks = 0;
        for (size_t i = 0; i < size_min(SPANS_PER_LAUNCH, count - first); i++) {
            task.spans[i] = spans[first + i];
            task.ends[i] = blocks += blocks_for(task.spans[i].count, PER_BLOCK, SIZE_MAX);
        }
        result = launch(kernels[rule->kind], blocks, on, task);
    }
    return result;
}

cudaError_t launch_add(launcher on, float *total, const float *values, size_t count)
{
    return launch(add, blocks_for(count, PER_BLOCK, SIZE_MAX), on, {total, values, count});
}

cudaError_t launch_lerp(launcher on, float *to, troupe_matrix from, float weight)
{
    return launch(interpolate, blocks_for(from.columns, PER_BLOCK, SIZE_MAX), on, {to, from, weight});
}

cudaError_t launch_add_squares(launcher on, double *total, const float *values, size_t count)
{
    return launch(add_squares, blocks_for(count, 4 * PER_BLOCK, MAX_SUMMING_BLOCKS), on,
                  {total, values, count, on.sums});
}

cudaError_t launch_bin_squares(launcher on, double *bins, const float *values, size_t count)
{
    return launch(bin_squares, blocks_for(count, PER_BLOCK, SIZE_MAX), on, {bins, values});
}
