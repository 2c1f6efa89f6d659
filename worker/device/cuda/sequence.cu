/* A transformer's kernels: embeddings, layer norms, and the softmax of attention. */
#include "worker/device/cuda/block.cuh"

namespace
{

struct embedding_task {
    embedding of;
};

__device__ inline size_t token_at(const embedding &of, size_t row)
{
    return static_cast<size_t>(static_cast<const int32_t *>(of.tokens.data)[row]);
}

__global__ void embed(embedding_task task)
{
    const embedding &of = task.of;
    size_t column = thread_in_grid();
    for (size_t row = blockIdx.y; column < of.out.columns && row < of.out.rows; row += gridDim.y)
        row_of(of.out, row)[column] = element_of(of.table, token_at(of, row), column) +
                                      element_of(of.positions, row % of.tokens.columns, column);
}

/* Each token and position belongs to one row of blocks, which adds its gradients in order, as atomics would
 * not. */
__global__ void embed_backward(embedding_task task)
{
    const embedding &of = task.of;
    size_t column = thread_in_grid();
    if (column >= of.out.columns)
        return;

    for (size_t row = blockIdx.y; !(of.table.flags & TROUPE_ACCUMULATE) && row < of.table.rows;
         row += gridDim.y)
        row_of(of.table, row)[column] = 0;
    for (size_t row = 0; row < of.out.rows; row++)
        if (static_cast<unsigned>(token_at(of, row)) % gridDim.y == blockIdx.y)
            row_of(of.table, token_at(of, row))[column] += row_of(of.out, row)[column];

    for (size_t position = blockIdx.y; position < of.positions.rows; position += gridDim.y) {
        float sum = of.positions.flags & TROUPE_ACCUMULATE ? row_of(of.positions, position)[column] : 0;
        for (size_t row = position; position < of.tokens.columns && row < of.out.rows;
             row += of.tokens.columns)
            sum += row_of(of.out, row)[column];
        row_of(of.positions, position)[column] = sum;
    }
}

/* A warp has one row. Warps that are past the last row have no columns, but take part in every barrier. */
struct warp_row {
    size_t row;
    unsigned lane, columns;
};

__device__ inline warp_row warp_row_of(const troupe_matrix &matrix)
{
    size_t row = static_cast<size_t>(blockIdx.x) * WARPS + threadIdx.x / LANES;
    return {row < matrix.rows ? row : 0, threadIdx.x % LANES,
            row < matrix.rows ? static_cast<unsigned>(matrix.columns) : 0};
}

struct norm_task {
    struct layer_norm of;
    troupe_matrix gain_terms; /* backward: what each row adds to the gain's gradient */
};

/* The mean, and the inverse of the deviation. */
__device__ inline float2 moments_of(const float *x, warp_row ours, float count)
{
    float sum = 0, squares = 0;
    for (unsigned i = ours.lane; i < ours.columns; i += LANES)
        sum += x[i];
    float mean = warp_sum({sum, 0}).x / count;
    for (unsigned i = ours.lane; i < ours.columns; i += LANES)
        squares += (x[i] - mean) * (x[i] - mean);
    return {mean, 1 / sqrtf(warp_sum({squares, 0}).x / count + LAYER_NORM_EPSILON)};
}

__global__ void normalize(norm_task task)
{
    warp_row ours = warp_row_of(task.of.x);
    const float *x = row_of(task.of.x, ours.row);
    float2 moments = moments_of(x, ours, static_cast<float>(task.of.x.columns));
    for (unsigned i = ours.lane; i < ours.columns; i += LANES)
        row_of(task.of.out, ours.row)[i] =
            (x[i] - moments.x) * moments.y * element_of(task.of.gain, 0, i) + element_of(task.of.bias, 0, i);
}

__global__ void normalize_backward(norm_task task)
{
    warp_row ours = warp_row_of(task.of.x);
    auto count = static_cast<float>(task.of.x.columns);
    const float *x = row_of(task.of.x, ours.row), *out = row_of(task.of.out, ours.row);
    float2 moments = moments_of(x, ours, count), sums = {0, 0};
    for (unsigned i = ours.lane; i < ours.columns; i += LANES) {
        float normed = (x[i] - moments.x) * moments.y, scaled = out[i] * element_of(task.of.gain, 0, i);
        row_of(task.gain_terms, ours.row)[i] = out[i] * normed;
        sums = {sums.x + scaled, sums.y + scaled * normed};
    }

    sums = warp_sum(sums);
    float *gradient = row_of(task.of.x_gradient, ours.row);
    for (unsigned i = ours.lane; i < ours.columns; i += LANES) {
        float normed = (x[i] - moments.x) * moments.y;
        float slope =
            (out[i] * element_of(task.of.gain, 0, i) - (sums.x + normed * sums.y) / count) * moments.y;
        gradient[i] = task.of.x_gradient.flags & TROUPE_ACCUMULATE ? gradient[i] + slope : slope;
    }
}

/* `out` is square attention matrices, one below another. */
__global__ void causal_softmax(pair_task task)
{
    warp_row ours = warp_row_of(task.out);
    float *row = row_of(task.out, ours.row), highest = -INFINITY, total = 0;
    unsigned visible = ours.columns ? static_cast<unsigned>(ours.row % ours.columns) + 1 : 0;
    for (unsigned i = ours.lane; i < visible; i += LANES)
        highest = fmaxf(highest, row[i]);
    highest = warp_sum<true>({highest, 0}).x;
    for (unsigned i = ours.lane; i < visible; i += LANES)
        total += row[i] = expf(row[i] - highest);

    total = warp_sum({total, 0}).x;
    for (unsigned i = ours.lane; i < ours.columns; i += LANES)
        row[i] = i < visible ? row[i] / total : 0;
}

__global__ void softmax_backward(pair_task task)
{
    warp_row ours = warp_row_of(task.out);
    float *gradient = row_of(task.out, ours.row), mean = 0;
    const float *weights = row_of(task.in, ours.row);
    for (unsigned i = ours.lane; i < ours.columns; i += LANES)
        mean += weights[i] * gradient[i];
    mean = warp_sum({mean, 0}).x;
    for (unsigned i = ours.lane; i < ours.columns; i += LANES)
        gradient[i] = weights[i] * (gradient[i] - mean);
}

unsigned blocks_for_rows(const troupe_matrix &matrix)
{
    return blocks_for(matrix.rows, WARPS, SIZE_MAX);
}

} // namespace

cudaError_t launch_embed(launcher on, const embedding *of, bool backward)
{
    constexpr size_t MAX_OWNERS = 256;
    dim3 blocks = blocks_over(of->out);
    blocks.y = backward ? blocks_for(of->out.rows, WARPS, MAX_OWNERS) : blocks.y;
    return launch<embedding_task>(backward ? embed_backward : embed, blocks, on, {*of});
}

cudaError_t launch_layer_norm(launcher on, const struct layer_norm *of, troupe_matrix gain_terms)
{
    return launch<norm_task>(gain_terms.data ? normalize_backward : normalize, blocks_for_rows(of->x), on,
                             {*of, gain_terms});
}

cudaError_t launch_causal_softmax(launcher on, troupe_matrix squares)
{
    return launch(causal_softmax, blocks_for_rows(squares), on, {squares, squares});
}

cudaError_t launch_softmax_backward(launcher on, troupe_matrix gradient, troupe_matrix weights)
{
    return launch(softmax_backward, blocks_for_rows(gradient), on, {gradient, weights});
}
