/* CUDA's runtime and libraries on the CPU, under the real headers, over which the CUDA module's own source
 * runs. It is for tests, and is as unkind as the real ones are allowed to be:
 *
 * - Host code that touches device memory crashes, and a host pointer in a device's place aborts.
 * - Streams run only while the host waits for one. Other streams then run as late as events allow, or on
 *   alternate waits as early, so a missing event or wait gives a wrong result.
 * - A call that queues work blocks while its stream is full, and freeing memory waits for every stream.
 * - NCCL returns ncclInProgress, checks counts and in-place offsets, and refuses calls from two threads at
 *   once. It says nothing of a dead peer. Once any rank has aborted, every rank's operations succeed at once,
 *   and fill their whole receive buffers with rubbish.
 *
 * The machine:
 *   SIM_GPUS=N           how many there are (4); GPU i has the UUID GPU-<i>badcafe
 *   SIM_DRIVER=N         the driver's CUDA version; 0 for no driver
 *   SIM_MAJOR=N          their compute capability (9)
 *   SIM_CUDNN=N          cuDNN's version (91900)
 *   SIM_NO_ALGORITHMS=1  cuBLASLt and cuDNN have no kernel for anything; with 2, cuBLASLt offers some first
 *   SIM_MEMORY=N         bytes on each (4 GiB)
 *   SIM_NCCL_MEMORY=N    bytes that must be free at the first launch on a communicator
 *   SIM_QUEUE=N          the work that a stream holds (1024); with 1, every launch waits for the one before
 *   SIM_EAGER=1          all memory is the device's, and work on stream 0 is done before its call returns. So
 *                        PyTorch's operations on the CPU can stand for its kernels on that stream.
 *
 * Faults:
 *   SIM_FORGET=A,B       stream A's waits for stream B do nothing; streams count from 0 as created
 *   SIM_FAULT=N          a sticky error, from the process's Nth CUDA call on, or from sim_strike_fault()
 *   SIM_HANG=1           instead its streams stop for ever, and no call fails
 *   SIM_KILL=R,N         rank R dies in the Nth NCCL launch on a communicator. Its peers get rubbish before
 *                        anyone hears of that.
 *   SIM_SILENT=1         instead they wait, until one of them aborts
 *   SIM_ONCE=FILE        SIM_FAULT and SIM_KILL strike only the process that removes this file
 *   SIM_ABORT_WAITS=1    an abort returns only once every peer has aborted or died
 *   SIM_NCCL_ERRORS=1    NCCL reports a dead peer, as it does over sockets
 *
 * Measuring:
 *   SIM_COUNT=1          prints the counts below, at exit
 *   SIM_DRY=1            kernels and large copies are counted but not run, so that any model fits */
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>

namespace sim
{

/* Returns whether it is done. If not, it is tried again, and its stream waits. */
using work = std::function<bool()>;

/* Each is one launch. The second never blocks, and its work is done even under SIM_DRY. */
void enqueue(cudaStream_t stream, work item);
void append(cudaStream_t stream, work item);

/* Blocks until the stream has room for a launch. */
void await_room(cudaStream_t stream);

/* Blocks until every stream is empty. */
cudaError_t synchronize_device();

struct counters {
    long waits;       /* of the host, for work that was not done yet */
    long allocations; /* on the device or pinned */
    long launches;    /* kernels, copies and fills, those of libraries included */
    long nccl;        /* launches by NCCL */
    size_t peak;      /* bytes on the device */
    size_t parked;    /* bytes of host memory that were mapped for the device */
};
extern counters counts;

/* faults.cc */
[[noreturn]] void die(const char *format, ...) __attribute__((format(printf, 1, 2)));
long setting(const char *name, long fallback);
bool is_dry();
bool is_eager();
bool may_strike(); /* see SIM_ONCE */
bool is_hung();
cudaError_t begin_call(); /* counts it, and returns the sticky error if there is one */

/* memory.cc */
void require_device(const void *pointer, size_t bytes, const char *what);
void require_no_host_pointer(const void *arguments, size_t bytes);
void unlock_memory(bool is_unlocked);

/* grid.cc: runs `thread` for every thread of every block. */
void run_grid(dim3 blocks, dim3 threads, const std::function<void()> &thread);

} // namespace sim
