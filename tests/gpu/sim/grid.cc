/* A block's threads are coroutines, each running alone from one __syncthreads to the next. They take
 * turns forwards and backwards, and blocks run last to first, so that nothing can lean on an order. */
#include "tests/gpu/sim/kernel_prelude.h"

#include <sys/mman.h>
#include <ucontext.h>

uint3 threadIdx, blockIdx;
dim3 gridDim;

namespace
{

constexpr size_t STACK_BYTES = 64 << 10, MOST_THREADS = 1024;

struct fiber {
    ucontext_t context;
    bool has_ended;
};

ucontext_t conductor;
fiber fibers[MOST_THREADS];
const std::function<void()> *body;
bool is_in_fiber;

void run_fiber()
{
    (*body)();
    fibers[threadIdx.x].has_ended = true;
}

void resume(unsigned thread, bool is_first_turn)
{
    static auto *stacks = static_cast<char *>(mmap(
        nullptr, STACK_BYTES * MOST_THREADS, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    fiber &self = fibers[thread];
    if (is_first_turn) {
        getcontext(&self.context);
        self.context.uc_stack = {stacks + thread * STACK_BYTES, 0, STACK_BYTES};
        self.context.uc_link = &conductor;
        self.has_ended = false;
        makecontext(&self.context, run_fiber, 0);
    }

    threadIdx = {thread, 0, 0};
    is_in_fiber = true;
    swapcontext(&conductor, &self.context);
    is_in_fiber = false;
}

void run_block(unsigned threads)
{
    resume(0, true);
    for (unsigned thread = 1; thread < threads; thread++) {
        threadIdx = {thread, 0, 0};
        if (fibers[0].has_ended) /* there is no barrier, so the others need no stacks */
            (*body)();
        else
            resume(thread, true);
    }

    for (bool backwards = true; !fibers[0].has_ended; backwards = !backwards) {
        for (unsigned i = 0; i < threads; i++)
            if (fibers[i].has_ended)
                sim::die("thread %u skipped a __syncthreads", i);
        for (unsigned i = 0; i < threads; i++)
            resume(backwards ? threads - 1 - i : i, false);
        for (unsigned i = 0; fibers[0].has_ended && i < threads; i++)
            if (!fibers[i].has_ended)
                sim::die("thread 0 skipped a __syncthreads");
    }
}

} // namespace

void __syncthreads()
{
    if (!is_in_fiber)
        sim::die("thread 0 skipped a __syncthreads");
    swapcontext(&fibers[threadIdx.x].context, &conductor);
}

void sim::run_grid(dim3 blocks, dim3 threads, const std::function<void()> &thread)
{
    gridDim = blocks;
    body = &thread;
    for (unsigned y = blocks.y; y-- > 0;) {
        for (unsigned x = blocks.x; x-- > 0;) {
            blockIdx = {x, y, 0};
            run_block(threads.x);
        }
    }
    body = nullptr;
}
