/* A block's threads are coroutines, each running alone from one __syncthreads to the next. They take turns
 * forwards and backwards, and blocks run last to first, so that nothing can depend on an order. */
#undef _FORTIFY_SOURCE /* its longjmp refuses to change stacks */
#include "tests/gpu/sim/kernel_prelude.h"

#include <csetjmp>
#include <sys/mman.h>
#include <ucontext.h>

uint3 threadIdx, blockIdx;
dim3 gridDim;

namespace
{

constexpr size_t STACK_BYTES = 64 << 10, MAX_THREADS = 1024;

/* A fiber is started once, and then runs one thread after another. Turns are taken with _longjmp, since
 * swapcontext makes a system call. */
struct fiber {
    jmp_buf resume_point;
    bool is_started, has_ended;
};

jmp_buf main_context;
fiber fibers[MAX_THREADS];
const std::function<void()> *body;
bool is_in_fiber;

void yield()
{
    if (!_setjmp(fibers[threadIdx.x].resume_point))
        _longjmp(main_context, 1);
}

void run_fiber()
{
    for (;;) {
        (*body)();
        fibers[threadIdx.x].has_ended = true;
        yield();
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
    fibers[thread].has_ended = false;
    is_in_fiber = true;
    if (!_setjmp(main_context)) {
        if (!fibers[threadIdx.x].is_started)
            enter_new_fiber(threadIdx.x);
        _longjmp(fibers[threadIdx.x].resume_point, 1);
    }
    is_in_fiber = false;
}

void run_block(unsigned threads)
{
    resume(0);
    for (unsigned thread = 1; thread < threads; thread++) {
        threadIdx = {thread, 0, 0};
        if (fibers[0].has_ended) /* there is no barrier, so the others need no stacks */
            (*body)();
        else
            resume(thread);
    }

    for (bool backwards = true; !fibers[0].has_ended; backwards = !backwards) {
        for (unsigned i = 0; i < threads; i++)
            if (fibers[i].has_ended)
                sim::die("thread %u skipped a __syncthreads", i);
        for (unsigned i = 0; i < threads; i++)
            resume(backwards ? threads - 1 - i : i);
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
    yield();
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
