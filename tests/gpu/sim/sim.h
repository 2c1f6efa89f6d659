/* A CUDA runtime, cuBLAS and NCCL on the CPU, under the real headers, over which the CUDA module's own
 * source runs. It is for tests, and is built to catch what would go wrong on a GPU:
 *
 * - Host code that touches device memory crashes, and a host pointer in a device's place aborts.
 * - Streams run only while the host polls one. Other streams then run as late as events allow, or on
 *   alternate waits as early, so a missing event or wait gives a wrong result.
 * - NCCL returns ncclInProgress, checks counts and in-place offsets, and notices a dead peer.
 *
 * Environment:
 *   SIM_GPUS=N           how many there are (4); GPU i has the UUID GPU-<i>badcafe
 *   SIM_DRIVER=N         the driver's CUDA version; 0 for no driver
 *   SIM_MAJOR=N          their compute capability (9)
 *   SIM_MEMORY=N         bytes on each
 *   SIM_FORGET=A,B       stream A's waits for stream B do nothing; streams count from 0 as created
 *   SIM_COUNT=1          prints how often the host waited and allocated, at exit */
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>

namespace sim
{

/* Returns whether it is done. If not, it is tried again, and its stream waits. */
using work = std::function<bool()>;

void enqueue(cudaStream_t stream, work item);

[[noreturn]] void die(const char *format, ...) __attribute__((format(printf, 1, 2)));
long setting(const char *name, long fallback);

/* memory.cc */
void require_device(const void *pointer, size_t bytes, const char *what);
void require_no_host_pointer(const void *arguments, size_t bytes);
void unlock_memory(bool is_unlocked);
extern long allocations;

/* grid.cc: runs `thread` for every thread of every block. */
void run_grid(dim3 blocks, dim3 threads, const std::function<void()> &thread);

} // namespace sim
