/* The fused kernels that span the vocabulary: the loss, and the gradient of the embedding. */
#include "worker/device/cuda/fused_kernels.h"
#include "worker/device/cuda/pack.cuh"

#include <float.h>

namespace
{

/* The loss. A block reads a row of logits twice: for its softmax, and to write its gradient. */

constexpr unsigned BATCH = 4; /* of packs, whose loads are in flight together */

struct loss_task {
    troupe_matrix gradient, outputs, targets; /* the first two may be one */
    double sample_weight;
    score *totals;
    block_sums *sums;
};

/* Of some logits: the highest, the first place where it occurs, and the sum of exp(logit - highest). */
struct softmax {
    float highest, sum;
    unsigned index;
};

/* The hardware's exponential is of base 2. */
__device__ inline float exponential(float x)
{
    return exp2f(x * static_cast<float>(M_LOG2E));
}

/* The logits come after all that `so_far` has seen. */
template <unsigned N> __device__ inline void take(softmax &so_far, floats<N> logits, unsigned column)
{
    float highest = logits.at[0];
    for (unsigned i = 1; i < N; i++)
        highest = fmaxf(highest, logits.at[i]);
    if (highest > so_far.highest) {
        so_far.sum *= exponential(so_far.highest - highest);
        so_far.highest = highest;
        for (unsigned i = N; i-- > 0;)
            so_far.index = logits.at[i] == highest ? column + i : so_far.index;
    }
    for (unsigned i = 0; i < N; i++)
        so_far.sum += exponential(logits.at[i] - so_far.highest);
}

/* A tie goes to the first class, as in torch.argmax. */
__device__ inline softmax merged(softmax a, softmax b)
{
    bool b_wins = b.highest > a.highest || (b.highest == a.highest && b.index < a.index);
    softmax high = b_wins ? b : a, low = b_wins ? a : b;
    high.sum += low.sum * exponential(low.highest - high.highest);
    return high;
}

/* Every thread of the block calls it, and gets the same result. */
__device__ inline softmax merged_over_block(softmax ours)
{
    __shared__ softmax of_warps[WARPS];
    for (unsigned distance = LANES / 2; distance > 0; distance /= 2)
        ours = merged(ours, {__shfl_xor_sync(ALL_LANES, ours.highest, distance),
                             __shfl_xor_sync(ALL_LANES, ours.sum, distance),
                             __shfl_xor_sync(ALL_LANES, ours.index, distance)});
    __syncthreads(); /* the last row's readers are done */
    if (threadIdx.x % LANES == 0)
        of_warps[threadIdx.x / LANES] = ours;
    __syncthreads();

    ours = of_warps[0];
    for (unsigned warp = 1; warp < WARPS; warp++)
        ours = merged(ours, of_warps[warp]);
    return ours;
}

/* Calls `visit(logits, column)` for this thread's packs of a row, and for its one of the columns that fill no
 * pack. Going `backwards` starts with what the cache is likeliest to have kept. */
template <unsigned N, bool backwards, class Visit>
__device__ inline void visit_row(const troupe_matrix &logits, size_t row, Visit visit)
{
    constexpr unsigned STEP = THREADS * N;
    auto columns = static_cast<unsigned>(logits.columns);
    unsigned packed = columns / N * N, batches = (packed + BATCH * STEP - 1) / (BATCH * STEP);
    for (unsigned done = 0; done < batches; done++) {
        unsigned first = (backwards ? batches - 1 - done : done) * BATCH * STEP + threadIdx.x * N;
        pack<half_bits, N> batch[BATCH] = {};
        for (unsigned i = 0; i < BATCH; i++)
            if (first + i * STEP < packed)
                batch[i] = pack_at<half_bits, N>(logits, row, first + i * STEP);
        for (unsigned i = 0; i < BATCH; i++)
            if (first + i * STEP < packed)
                visit(widen(batch[i], logits.type), first + i * STEP);
    }
    if (packed + threadIdx.x < columns)
        visit(load<half_bits, 1>(logits, row, packed + threadIdx.x), packed + threadIdx.x);
}

template <unsigned N> __global__ void __launch_bounds__(THREADS, 4) cross_entropy(loss_task task)
{
    auto weight = static_cast<float>(task.sample_weight);
    double2 score = {0, 0};
    for (size_t row = blockIdx.x; row < task.outputs.rows; row += gridDim.x) {
        auto label = static_cast<unsigned>(static_cast<const int32_t *>(task.targets.data)[row]);
        float chosen = element_of(task.outputs, row, label);
        softmax whole = {-FLT_MAX, 0, 0}; /* not -inf, which could not be subtracted from itself */
        visit_row<N, false>(task.outputs, row,
                            [&](auto logits, unsigned column) { take(whole, logits, column); });
        whole = merged_over_block(whole);

        float factor = weight / whole.sum;
        visit_row<N, true>(task.outputs, row, [&](auto values, unsigned column) {
            for (float &value : values.at)
                value = exponential(value - whole.highest) * factor;
            for (unsigned i = 0; i < sizeof values / sizeof(float); i++)
                values.at[i] -= label - column == i ? weight : 0;
            store_narrow(task.gradient, row, column, values);
        });
        if (threadIdx.x == 0) {
            score.x += logf(whole.sum) + (whole.highest - chosen);
            score.y += whole.index == label;
        }
    }
    grid_sum(score, task.sums, &task.totals->loss, &task.totals->correct);
}

/* The embedding. Each token and position belongs to one row of blocks, which adds its gradients in order, as
 * atomics would not. A thread has N columns. */

struct embedding_task {
    embedding of;
};

/* A warp looks at 32 tokens at a time. The row that it last added to stays in registers, since a frequent
 * token would otherwise wait for its own last store. gridDim.y is a power of two. */
template <unsigned N> __device__ inline void add_to_tokens(const embedding &of, size_t column)
{
    constexpr unsigned NONE = ~0U;
    const auto *tokens = static_cast<const unsigned *>(of.tokens.data);
    unsigned held = NONE;
    floats<N> sum = {};
    for (size_t first = 0; first < of.out.rows; first += LANES) {
        size_t looked_at = first + threadIdx.x % LANES;
        bool is_ours = looked_at < of.out.rows && (tokens[looked_at] & (gridDim.y - 1)) == blockIdx.y;
        for (unsigned found = __ballot_sync(ALL_LANES, is_ours); found && column < of.out.columns;
             found &= found - 1) {
            size_t row = first + __ffs(static_cast<int>(found)) - 1;
            floats<N> gradient = load<float, N>(of.out, row, column);
            if (tokens[row] != held) {
                if (held != NONE)
                    store(of.table, held, column, sum);
                held = tokens[row];
                sum = load<float, N>(of.table, held, column);
            }
            sum += gradient;
        }
    }
    if (held != NONE)
        store(of.table, held, column, sum);
}

template <unsigned N> __device__ inline void add_to_positions(const embedding &of, size_t column)
{
    for (size_t position = blockIdx.y; position < of.positions.rows; position += gridDim.y) {
        floats<N> sum = {};
        if (of.positions.flags & TROUPE_ACCUMULATE)
            sum = load<float, N>(of.positions, position, column);
        for (size_t row = position; position < of.tokens.columns && row < of.out.rows;
             row += of.tokens.columns)
            sum += load<float, N>(of.out, row, column);
        store(of.positions, position, column, sum);
    }
}

template <unsigned N> __global__ void embed_backward(embedding_task task)
{
    const embedding &of = task.of;
    size_t column = thread_in_grid() * N;
    if (thread_in_grid() / LANES * LANES * N >= of.out.columns)
        return; /* the whole warp does */

    if (column < of.out.columns) {
        add_to_positions<N>(of, column);
        for (size_t row = blockIdx.y; !(of.table.flags & TROUPE_ACCUMULATE) && row < of.table.rows;
             row += gridDim.y)
            store(of.table, row, column, floats<N>{});
    }
    add_to_tokens<N>(of, column);
}

} // namespace

cudaError_t launch_fused_cross_entropy(launcher on, const loss *loss)
{
    bool packs = has_aligned_rows(loss->outputs) && has_aligned_rows(loss->gradient);
    return launch<loss_task>(
        packs ? cross_entropy<PACK> : cross_entropy<1>, blocks_for(loss->outputs.rows, 1, RESIDENT_BLOCKS),
        on, {loss->gradient, loss->outputs, loss->targets, loss->sample_weight, loss->score, on.sums});
}

cudaError_t launch_fused_embed_backward(launcher on, const embedding *of)
{
    constexpr unsigned HALF = PACK / 2, MAX_OWNERS = 2 * RESIDENT_BLOCKS, ROWS_EACH = 8;
    bool packs = is_packed(of->out) && is_packed(of->table) && is_packed(of->positions);
    dim3 blocks(blocks_for(of->out.columns, THREADS * (packs ? HALF : 1), SIZE_MAX), 1);
    while (blocks.y < MAX_OWNERS && blocks.y * ROWS_EACH < of->out.rows)
        blocks.y *= 2;
    return launch<embedding_task>(packs ? embed_backward<HALF> : embed_backward<1>, blocks, on, {*of});
}
