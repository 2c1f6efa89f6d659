/* A block's threads are coroutines, each running alone from one __syncthreads or shuffle to the next. They
 * take turns forwards and backwards, and blocks run last to first, so that nothing can depend on an order. */
#undef _FORTIFY_SOURCE /* its longjmp refuses to change stacks */
#include "tests/gpu/sim/kernel_prelude.h"

#include <algorithm>
#include <csetjmp>
#include <sys/mman.h>
#include <ucontext.h>

uint3 threadIdx, blockIdx;
dim3 gridDim;

namespace
{

constexpr size_t STACK_BYTES = 64 << 10, MAX_THREADS = 1024;
constexpr unsigned LANES = 32;

enum state { AT_BARRIER, IN_EXCHANGE, ENDED };

/* A fiber is started once, and then runs one thread after another. Turns are taken with _longjmp, since
 * swapcontext makes a system call. */
struct fiber {
    jmp_buf resume_point;
    bool is_started;
    state stop; /* where it last yielded */
};

jmp_buf main_context;
fiber fibers[MAX_THREADS];
const std::function<void()> *body;
bool is_in_fiber;
unsigned posted[LANES], exchanged[LANES]; /* by the warp that is running */

void yield(state stop)
{
    if (!is_in_fiber)
        sim::die("thread %u waits for a lane that has ended", threadIdx.x);
    fibers[threadIdx.x].stop = stop;
    if (!_setjmp(fibers[threadIdx.x].resume_point))
        _longjmp(main_context, 1);
}

void run_fiber()
{
    for (;;) {
        (*body)();
        yield(ENDED);
    }
}

void enter_new_fiber(unsigned thread)
{
    static auto *stacks = static_cast<char *>(
        mmap(nullptr, STACK_BYTES * MAX_THREADS, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks + thread * STACK_BYTES, 0, STACK_BYTES};
    makecontext(&context, run_fiber, 0);
    fibers[thread].is_started = true;
    setcontext(&context);
}

void resume(unsigned thread)
{
    threadIdx = {thread, 0, 0};
    is_in_fiber = true;
    if (!_setjmp(main_context)) {
        if (!fibers[threadIdx.x].is_started)
            enter_new_fiber(threadIdx.x);
        _longjmp(fibers[threadIdx.x].resume_point, 1);
    }
    is_in_fiber = false;
}

/* Runs a warp through its exchanges, until it ends or reaches a barrier. A lane needs no stack of its own if
 * the first lane ran from start to end. */
state run_warp(unsigned first, bool is_start, bool backwards)
{
    for (;; is_start = false, backwards = !backwards) {
        const fiber &leader = fibers[first + (backwards ? LANES - 1 : 0)];
        for (unsigned i = 0; i < LANES; i++) {
            unsigned thread = first + (backwards ? LANES - 1 - i : i);
            threadIdx = {thread, 0, 0};
            if (i > 0 && is_start && leader.stop == ENDED) {
                (*body)();
                continue;
            }
            resume(thread);
            if (fibers[thread].stop != leader.stop)
                sim::die("thread %u parted from its warp at a barrier or shuffle", thread);
        }
        if (leader.stop != IN_EXCHANGE)
            return leader.stop;
        std::copy(posted, posted + LANES, exchanged);
    }
}

void run_block(unsigned threads)
{
    state block = AT_BARRIER;
    for (unsigned round = 0; block == AT_BARRIER; round++) {
        bool backwards = round % 2 == 1;
        for (unsigned done = 0; done < threads; done += LANES) {
            state warp = run_warp(backwards ? threads - LANES - done : done, round == 0, backwards);
            if (done > 0 && warp != block)
                sim::die("a warp skipped a __syncthreads");
            block = warp;
        }
    }
}

} // namespace

void __syncthreads()
{
    yield(AT_BARRIER);
}

const unsigned *exchange_in_warp(unsigned mask, unsigned word)
{
    if (mask != ~0U)
        sim::die("only whole warps are simulated");
    posted[threadIdx.x % LANES] = word;
    yield(IN_EXCHANGE);
    return exchanged;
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
