/* The fused layer norm, the sums over rows that give the gradients of gains and biases, and conversions. */
#include "worker/device/cuda/fused_kernels.h"
#include "worker/device/cuda/pack.cuh"

namespace
{

/* Between a row of floats and a narrow one. */
__global__ void convert_row(pair_task task)
{
    size_t column = thread_in_grid() * PACK;
    if (column < task.out.columns && task.out.type == TROUPE_FLOAT32)
        store(task.out, 0, column, load<half_bits, PACK>(task.in, 0, column));
    else if (column < task.out.columns)
        store_narrow(task.out, 0, column, load<float, PACK>(task.in, 0, column));
}

/* Sums over rows */

struct row_sum_task {
    row_sum of;
};

/* A block has a tile of columns and a slice of the rows. Each thread brings the sum for its N columns, and
 * the first TILE_COLUMNS threads each get one column's. */
template <unsigned N> __device__ inline float sum_in_tile(floats<N> ours)
{
    constexpr unsigned GROUPS = THREADS * N / TILE_COLUMNS;
    __shared__ floats<N> parts[THREADS];
    parts[threadIdx.x] = ours;
    __syncthreads();

    float sum = 0;
    for (unsigned group = 0; threadIdx.x < TILE_COLUMNS && group < GROUPS; group++)
        sum += parts[(group * TILE_COLUMNS + threadIdx.x) / N].at[threadIdx.x % N];
    return sum;
}

/* Returns whether this block is its tile's last, which then has the sum over all slices, taken in order. */
__device__ inline bool sum_over_slices(float &sum, tile_sums *tiles)
{
    __shared__ bool is_last;
    volatile float(*parts)[TILE_COLUMNS] = tiles->parts + blockIdx.x * gridDim.y;
    if (threadIdx.x < TILE_COLUMNS)
        parts[blockIdx.y][threadIdx.x] = sum;
    __threadfence(); /* our parts must be visible before our count is */
    __syncthreads();
    if (threadIdx.x == 0) {
        is_last =
            atomicInc(&tiles->finished[blockIdx.x], gridDim.y - 1) == gridDim.y - 1; /* and wraps to 0 */
        __threadfence();
    }
    __syncthreads();
    if (!is_last)
        return false;

    floats<1> ours = {};
    for (unsigned slice = threadIdx.x / TILE_COLUMNS; slice < gridDim.y; slice += THREADS / TILE_COLUMNS)
        ours.at[0] += parts[slice][threadIdx.x % TILE_COLUMNS];
    sum = sum_in_tile(ours);
    return true;
}

template <class T, unsigned N> __device__ inline floats<N> sum_slice(const row_sum &of)
{
    constexpr unsigned WIDTH = TILE_COLUMNS / N, GROUPS = THREADS / WIDTH, BATCH = 4;
    size_t column = static_cast<size_t>(blockIdx.x) * TILE_COLUMNS + threadIdx.x % WIDTH * N,
           step = gridDim.y * GROUPS;

    floats<N> sum = {};
    for (size_t first = blockIdx.y * GROUPS + threadIdx.x / WIDTH; column < of.x.columns && first < of.x.rows;
         first += BATCH * step) {
        pack<T, N> batch[BATCH] = {}; /* so that several loads are in flight */
        for (unsigned i = 0; i < BATCH; i++)
            if (first + i * step < of.x.rows)
                batch[i] = pack_at<T, N>(of.x, first + i * step, column);
        for (unsigned i = 0; i < BATCH; i++) {
            floats<N> values = widen(batch[i], of.x.type);
            sum += values;
            if (sizeof(T) == sizeof(float) && of.rounded.data && first + i * step < of.x.rows)
                store_narrow(of.rounded, first + i * step, column, values);
        }
    }
    return sum;
}

template <class T, unsigned N> __global__ void __launch_bounds__(THREADS, 4) sum_rows(row_sum_task task)
{
    const row_sum &of = task.of;
    float sum = sum_in_tile(sum_slice<T, N>(of));
    if (gridDim.y > 1 && !sum_over_slices(sum, of.tiles))
        return;

    size_t column = static_cast<size_t>(blockIdx.x) * TILE_COLUMNS + threadIdx.x, split = of.sums[0].columns;
    if (threadIdx.x >= TILE_COLUMNS || column >= of.x.columns)
        return;
    float *out = column < split ? row_of(of.sums[0], 0) + column : row_of(of.sums[1], 0) + (column - split);
    *out = (column < split ? of.sums[0].flags : of.sums[1].flags) & TROUPE_ACCUMULATE ? *out + sum : sum;
}

/* Layer norms. A warp reads a row once for its sums, and the second reading comes from the cache. */

struct norm_task {
    struct layer_norm of;
    troupe_matrix parts;
};

struct row_moments {
    float mean, scale;           /* the second is the inverse of the deviation */
    float mean_slope, mean_tilt; /* backward: of gain * gradient, and of that times the normed row */
};

/* The sums are of distances from the row's first element. One pass then suffices, and a mean that is large
 * beside the deviation does not cancel the variance. */
template <unsigned N, bool backward>
__device__ inline row_moments moments_of(const struct layer_norm &of, size_t row)
{
    float origin = row_of(of.x, row)[0], sum = 0, squares = 0, slope = 0, tilt = 0;
    for (size_t column = threadIdx.x % LANES * N; column < of.x.columns; column += LANES * N) {
        floats<N> x = load<float, N>(of.x, row, column), gradient = {}, gain = {};
        if (backward) {
            gradient = load<half_bits, N>(of.out, row, column);
            gain = load<half_bits, N>(of.gain, 0, column);
        }
        for (unsigned i = 0; i < N; i++) {
            float distance = x.at[i] - origin, scaled = gradient.at[i] * gain.at[i];
            sum += distance, squares += distance * distance;
            slope += scaled, tilt += scaled * distance;
        }
    }

    float share = 1 / static_cast<float>(of.x.columns), offset = sum_over_lanes(sum) * share,
          variance = sum_over_lanes(squares) * share - offset * offset;
    row_moments moments = {origin + offset, 1 / sqrtf((variance < 0 ? 0 : variance) + LAYER_NORM_EPSILON), 0,
                           0};
    if (backward) {
        moments.mean_slope = sum_over_lanes(slope) * share;
        moments.mean_tilt = (sum_over_lanes(tilt) * share - offset * moments.mean_slope) * moments.scale;
    }
    return moments;
}

template <unsigned N> __global__ void normalize(norm_task task)
{
    const struct layer_norm &of = task.of;
    size_t row = thread_in_grid() / LANES;
    if (row >= of.x.rows)
        return;

    row_moments moments = moments_of<N, false>(of, row);
    for (size_t column = threadIdx.x % LANES * N; column < of.x.columns; column += LANES * N) {
        floats<N> x = load<float, N>(of.x, row, column), gain = load<half_bits, N>(of.gain, 0, column),
                  bias = load<half_bits, N>(of.bias, 0, column);
        for (unsigned i = 0; i < N; i++)
            x.at[i] = (x.at[i] - moments.mean) * moments.scale * gain.at[i] + bias.at[i];
        store_narrow(of.out, row, column, x);
    }
}

/* A thread goes down N columns of up to WARPS rows, and adds their terms to its block's row of `parts`. */
template <unsigned N>
__device__ inline void finish_columns(const norm_task &task, size_t first, size_t column,
                                      const row_moments *moments)
{
    constexpr unsigned BATCH = 4;
    const struct layer_norm &of = task.of;
    floats<N> gain = load<half_bits, N>(of.gain, 0, column), gain_sum = {}, bias_sum = {};
    if (first != blockIdx.x * WARPS) {
        gain_sum = load<float, N>(task.parts, blockIdx.x, column);
        bias_sum = load<float, N>(task.parts, blockIdx.x, of.x.columns + column);
    }

    for (size_t top = first; top < first + WARPS && top < of.x.rows; top += BATCH) {
        floats<N> totals[BATCH] = {}; /* read first, since no load can move above a store that may alias it */
        for (unsigned k = 0; k < BATCH; k++)
            if ((of.x_gradient.flags & TROUPE_ACCUMULATE) && top + k < of.x.rows)
                totals[k] = load<float, N>(of.x_gradient, top + k, column);

        for (unsigned k = 0; k < BATCH && top + k < of.x.rows; k++) {
            row_moments row = moments[top + k - first];
            floats<N> x = load<float, N>(of.x, top + k, column),
                      gradient = load<half_bits, N>(of.out, top + k, column);
            for (unsigned i = 0; i < N; i++) {
                float normed = (x.at[i] - row.mean) * row.scale;
                gain_sum.at[i] += gradient.at[i] * normed;
                totals[k].at[i] +=
                    (gradient.at[i] * gain.at[i] - row.mean_slope - normed * row.mean_tilt) * row.scale;
            }
            bias_sum += gradient;
            store(of.x_gradient, top + k, column, totals[k]);
        }
    }
    store(task.parts, blockIdx.x, column, gain_sum);
    store(task.parts, blockIdx.x, of.x.columns + column, bias_sum);
}

/* A block takes a row for each warp at a time. Its threads then share those rows by columns, in half packs,
 * which are 16 bytes of floats. */
template <unsigned N> __global__ void __launch_bounds__(THREADS, 4) normalize_backward(norm_task task)
{
    constexpr unsigned HALF = (N + 1) / 2;
    __shared__ row_moments moments[WARPS];
    unsigned warp = threadIdx.x / LANES;
    for (size_t first = blockIdx.x * WARPS; first < task.of.x.rows; first += gridDim.x * WARPS) {
        row_moments ours =
            first + warp < task.of.x.rows ? moments_of<N, true>(task.of, first + warp) : row_moments{};
        __syncthreads(); /* the last rows' readers are done */
        if (threadIdx.x % LANES == 0)
            moments[warp] = ours;
        __syncthreads();

        for (size_t column = threadIdx.x * HALF; column < task.of.x.columns; column += THREADS * HALF)
            finish_columns<HALF>(task, first, column, moments);
    }
}

} // namespace

cudaError_t launch_fused_convert(launcher on, troupe_matrix to, troupe_matrix from)
{
    if (to.rows > 1 || to.type == from.type || !is_packed(to) || !is_packed(from))
        return launch_convert(on, to, from);
    return launch(convert_row, blocks_for(to.columns, THREADS * PACK, SIZE_MAX), on, {to, from});
}

cudaError_t launch_fused_sum_rows(launcher on, const row_sum *of)
{
    constexpr size_t LEAST_ROWS = 128; /* for a slice: a batch for each thread */
    size_t tiles = divide_up(of->x.columns, TILE_COLUMNS);
    dim3 blocks(static_cast<unsigned>(tiles), blocks_for(of->x.rows, LEAST_ROWS, RESIDENT_BLOCKS / tiles));
    bool packs = is_packed(of->x) && is_packed(of->rounded);
    if (of->x.type == TROUPE_FLOAT32)
        return launch<row_sum_task>(packs ? sum_rows<float, PACK> : sum_rows<float, 1>, blocks, on, {*of});
    return launch<row_sum_task>(packs ? sum_rows<half_bits, PACK> : sum_rows<half_bits, 1>, blocks, on,
                                {*of});
}

cudaError_t launch_fused_layer_norm(launcher on, const struct layer_norm *of)
{
    bool packs = is_packed(of->out) && is_packed(of->x) && is_packed(of->gain) && is_packed(of->bias);
    return launch<norm_task>(packs ? normalize<PACK> : normalize<1>, blocks_for(of->x.rows, WARPS, SIZE_MAX),
                             on, {*of, {}});
}

cudaError_t launch_fused_layer_norm_backward(launcher on, const struct layer_norm *of, troupe_matrix parts)
{
    bool packs = is_packed(of->out) && is_packed(of->x) && is_packed(of->gain) && is_packed(of->x_gradient) &&
                 is_packed(parts);
    return launch<norm_task>(packs ? normalize_backward<PACK> : normalize_backward<1>,
                             static_cast<unsigned>(parts.rows), on, {*of, parts});
}

size_t layer_norm_part_count(size_t rows)
{
    return blocks_for(rows, WARPS, RESIDENT_BLOCKS);
}
