/* The kernels that models call, except matrix products. */
#include "worker/device/cuda/block.cuh"
#include "worker/device/cuda/fused_kernels.h"

namespace
{

/* Only an fp32 matrix can be added to. */
__device__ inline void set_element(const troupe_matrix &matrix, size_t row, size_t column, float value)
{
    size_t at = row * matrix.stride + column;
    if (matrix.type == TROUPE_BFLOAT16)
        static_cast<__nv_bfloat16 *>(matrix.data)[at] = __float2bfloat16(value);
    else if (matrix.type == TROUPE_FLOAT16)
        static_cast<__half *>(matrix.data)[at] = __float2half(value);
    else
        row_of(matrix, row)[column] =
            matrix.flags & TROUPE_ACCUMULATE ? row_of(matrix, row)[column] + value : value;
}

__global__ void convert(pair_task task)
{
    size_t column = thread_in_grid();
    for (size_t row = blockIdx.y; column < task.out.columns && row < task.out.rows; row += gridDim.y)
        set_element(task.out, row, column, element_of(task.in, row, column));
}

template <bool slope> __device__ inline float gelu_at(float x)
{
    float gate = 1 / (1 + expf(-x * (GELU_LINEAR + GELU_CUBIC * x * x)));
    return slope ? gate + gate * (1 - gate) * x * (GELU_LINEAR + 3 * GELU_CUBIC * x * x) : x * gate;
}

template <bool backward> __global__ void gelu(pair_task task)
{
    size_t column = thread_in_grid();
    for (size_t row = blockIdx.y; column < task.out.columns && row < task.out.rows; row += gridDim.y) {
        float value = gelu_at<backward>(row_of(task.in, row)[column]), &out = row_of(task.out, row)[column];
        out = backward ? out * value : value;
    }
}

struct epilogue_task {
    product of;
};

__global__ void finish_product(epilogue_task task)
{
    const product &of = task.of;
    size_t column = thread_in_grid();
    for (size_t row = blockIdx.y; column < of.c.columns && row < of.c.rows; row += gridDim.y) {
        float value = element_of(of.c, row, column);
        if (of.epilogue == EPILOGUE_GELU_BACKWARD)
            value *= gelu_at<true>(element_of(of.extra, row, column));
        else
            value += element_of(of.bias, 0, column);

        if (of.epilogue == EPILOGUE_BIAS_RESIDUAL)
            value += element_of(of.extra, row, column);
        if (of.epilogue == EPILOGUE_BIAS_GELU) {
            set_element(of.extra, row, column, value);
            value = gelu_at<false>(value);
        }
        set_element(of.c, row, column, value);
    }
}

template <bool relu> __global__ void add_bias(pair_task task)
{
    size_t column = thread_in_grid();
    for (size_t row = blockIdx.y; column < task.out.columns && row < task.out.rows; row += gridDim.y) {
        float value = row_of(task.out, row)[column] + element_of(task.in, 0, column);
        row_of(task.out, row)[column] = relu && value < 0 ? 0 : value; /* keeps a NaN, for the vote to find */
    }
}

__global__ void relu_backward(pair_task task)
{
    size_t column = thread_in_grid();
    for (size_t row = blockIdx.y; column < task.out.columns && row < task.out.rows; row += gridDim.y)
        if (!(row_of(task.in, row)[column] > 0))
            row_of(task.out, row)[column] = 0;
}

/* A block has `width` columns, and each group of `width` threads has some of the rows. */
template <unsigned width> __global__ void sum_rows(pair_task task)
{
    constexpr unsigned groups = THREADS / width;
    __shared__ float parts[groups][width];
    unsigned lane = threadIdx.x % width, group = threadIdx.x / width;
    size_t column = static_cast<size_t>(blockIdx.x) * width + lane;

    float sum = 0;
    for (size_t row = group; column < task.in.columns && row < task.in.rows; row += groups)
        sum += row_of(task.in, row)[column];
    parts[group][lane] = sum;
    __syncthreads();
    if (group != 0 || column >= task.in.columns)
        return;

    for (unsigned other = 1; other < groups; other++)
        sum += parts[other][lane];
    float *out = row_of(task.out, 0) + column;
    *out = task.out.flags & TROUPE_ACCUMULATE ? *out + sum : sum;
}

struct loss_task {
    troupe_matrix gradient, outputs, targets; /* the first two may be one */
    double sample_weight;
    score *totals;
    block_sums *sums;
};

struct argmax {
    float value;
    unsigned index;
};

/* A tie goes to the first class, as in torch.argmax. */
__device__ inline argmax higher(argmax a, argmax b)
{
    return b.value > a.value || (b.value == a.value && b.index < a.index) ? b : a;
}

/* A warp has one row at a time. Warps that are past the last row still take part in every barrier. */
__global__ void cross_entropy(loss_task task)
{
    __shared__ argmax maxima[WARPS][LANES];
    __shared__ double exp_sums[WARPS][LANES];
    unsigned lane = threadIdx.x % LANES, warp = threadIdx.x / LANES;

    double2 score = {0, 0};
    for (size_t first = blockIdx.x * WARPS; first < task.outputs.rows; first += gridDim.x * WARPS) {
        bool is_real = first + warp < task.outputs.rows;
        size_t row = is_real ? first + warp : first;
        unsigned classes = is_real ? static_cast<unsigned>(task.outputs.columns) : 0;
        unsigned label = static_cast<unsigned>(static_cast<const int32_t *>(task.targets.data)[row]);
        const float *logits = row_of(task.outputs, row);
        float *gradient = row_of(task.gradient, row), chosen = is_real ? logits[label] : 0;

        argmax best = {-INFINITY, 0};
        for (unsigned i = lane; i < classes; i += LANES)
            best = higher(best, {logits[i], i});
        maxima[warp][lane] = best;
        __syncthreads();
        for (unsigned other = 0; other < LANES; other++)
            best = higher(best, maxima[warp][other]);

        double exp_sum = 0;
        for (unsigned i = lane; i < classes; i += LANES)
            exp_sum += gradient[i] = expf(logits[i] - best.value);
        exp_sums[warp][lane] = exp_sum;
        __syncthreads();
        exp_sum = 0;
        for (unsigned other = 0; other < LANES; other++)
            exp_sum += exp_sums[warp][other];

        auto factor = static_cast<float>(task.sample_weight / exp_sum),
             weight = static_cast<float>(task.sample_weight);
        for (unsigned i = lane; i < classes; i += LANES)
            gradient[i] = gradient[i] * factor - (i == label ? weight : 0);
        if (is_real && lane == 0) {
            score.x += log(exp_sum) + (best.value - chosen);
            score.y += best.index == label;
        }
    }
    grid_sum(score, task.sums, &task.totals->loss, &task.totals->correct);
}

__global__ void squared_error(loss_task task)
{
    size_t width = task.outputs.columns;
    auto slope = static_cast<float>(2 * task.sample_weight / static_cast<double>(width));

    double total = 0;
    for (size_t i = thread_in_grid(); i < task.outputs.rows * width; i += threads_in_grid()) {
        size_t row = i / width, column = i % width;
        float error = row_of(task.outputs, row)[column] - row_of(task.targets, row)[column];
        row_of(task.gradient, row)[column] = slope * error;
        total += static_cast<double>(error) * error;
    }
    grid_sum({total / static_cast<double>(width), 0}, task.sums, &task.totals->loss, nullptr);
}

loss_task task_of(const loss *loss, launcher on)
{
    return {loss->gradient, loss->outputs, loss->targets, loss->sample_weight, loss->score, on.sums};
}

} // namespace

cudaError_t launch_convert(launcher on, troupe_matrix to, troupe_matrix from)
{
    return launch(convert, blocks_over(to), on, {to, from});
}

cudaError_t launch_gelu(launcher on, troupe_matrix out, troupe_matrix x, bool backward)
{
    return launch<pair_task>(backward ? gelu<true> : gelu<false>, blocks_over(out), on, {out, x});
}

cudaError_t launch_epilogue(launcher on, const product *of)
{
    return launch(finish_product, blocks_over(of->c), on, {*of});
}

cudaError_t launch_add_bias(launcher on, troupe_matrix x, troupe_matrix bias, bool relu)
{
    return launch<pair_task>(relu ? add_bias<true> : add_bias<false>, blocks_over(x), on, {x, bias});
}

cudaError_t launch_relu_backward(launcher on, troupe_matrix gradient, troupe_matrix output)
{
    return launch(relu_backward, blocks_over(gradient), on, {gradient, output});
}

cudaError_t launch_sum_rows(launcher on, troupe_matrix sum, troupe_matrix x)
{
    constexpr unsigned SECTOR =
        8; /* the fewest floats that memory gives at once; a tall matrix needs the blocks */
    if (x.rows > THREADS)
        return launch<pair_task>(sum_rows<SECTOR>, blocks_for(x.columns, SECTOR, SIZE_MAX), on, {sum, x});
    return launch<pair_task>(sum_rows<LANES>, blocks_for(x.columns, LANES, SIZE_MAX), on, {sum, x});
}

cudaError_t launch_cross_entropy(launcher on, const loss *loss)
{
    return launch(cross_entropy, blocks_for(loss->outputs.rows, WARPS, MAX_SUMMING_BLOCKS), on,
                  task_of(loss, on));
}

cudaError_t launch_squared_error(launcher on, const loss *loss)
{
    size_t count = loss->outputs.rows * loss->outputs.columns;
    return launch(squared_error, blocks_for(count, 4 * THREADS, MAX_SUMMING_BLOCKS), on, task_of(loss, on));
}
