/* Copies between host and device, and the one place where the host waits. */
#include "base/numbers.h"
#include "worker/device/cuda/cuda.h"

#include <assert.h>
#include <sched.h>
#include <string.h>

enum { RETURN_BYTES = 4 << 20, ALIGNMENT = 256 };

/* Below this, a copy is over before a second stream would have paid for its two extra calls. */
enum { LEAST_OVERLAPPED_BYTES = 32 << 10 };

void ferry_open(struct cuda *cuda)
{
    struct ferry *ferry = &cuda->ferry;
    void *returns = NULL;
    cuda_check(cuda, cudaStreamCreateWithFlags(&ferry->stream, cudaStreamNonBlocking), "create a stream");
    cuda_check(cuda, cudaEventCreateWithFlags(&ferry->arrived, cudaEventDisableTiming), "create an event");
    cuda_check(cuda, cudaMallocHost(&returns, RETURN_BYTES), "allocate pinned memory");
    ferry->returns = returns;
}

void ferry_close(struct cuda *cuda)
{
    struct ferry *ferry = &cuda->ferry;
    cudaFreeHost(ferry->pinned);
    cudaFreeHost(ferry->returns);
    if (ferry->arrived)
        cudaEventDestroy(ferry->arrived);
    if (ferry->stream)
        cudaStreamDestroy(ferry->stream);
}

enum status ferry_reserve(struct device *device, size_t bytes, struct error *err)
{
    struct cuda *cuda = cuda_of(device);
    struct ferry *ferry = &cuda->ferry;
    if (ferry->pinned && bytes <= ferry->capacity)
        return STATUS_OK;
    if (ferry->inbox)
        device->ops->release(device, ferry->inbox);
    cudaFreeHost(ferry->pinned);
    ferry->capacity = round_up(size_max(bytes, DEVICE_CHUNK_BYTES), ALIGNMENT);

    void *pinned = NULL, *inbox = NULL;
    cuda_check(cuda, cudaMallocHost(&pinned, ferry->capacity), "allocate pinned memory");
    enum status status = device->ops->allocate(device, ferry->capacity, &inbox, err);
    ferry->pinned = pinned;
    ferry->inbox = inbox;

    /* The inbox is zeroed on `compute`, which the ferry's own stream never waits for. */
    return status == STATUS_OK ? ferry_download(device, NULL, NULL, 0, err) : status;
}

/* Polls, because a synchronise could not be left if a peer died. */
static void wait_for_device(struct cuda *cuda)
{
    for (cudaError_t result = cudaErrorNotReady; result == cudaErrorNotReady && cuda->status == STATUS_OK;) {
        result = cudaStreamQuery(cuda->compute);
        if (result == cudaErrorNotReady)
            sched_yield();
        else
            cuda_check(cuda, result, "run queued work");
        if (cuda->watch && cuda->status == STATUS_OK) /* even when done: a failed collective leaves rubbish */
            cuda->status = cuda->watch(cuda->watch_context, &cuda->failure);
    }
    cuda->ferry.used = 0;
}

void *ferry_stage(struct device *device, void *destination, size_t bytes)
{
    struct cuda *cuda = cuda_of(device);
    struct ferry *ferry = &cuda->ferry;
    assert(bytes <= ferry->capacity);
    if (bytes > ferry->capacity - ferry->used)
        wait_for_device(cuda);

    ferry->destination = destination;
    ferry->bytes = bytes;
    return ferry->pinned + ferry->used;
}

/* Queued kernels may still be reading the destination. So a large copy crosses the bus meanwhile, into
 * the inbox, and takes its last short hop in their order. */
void ferry_upload(struct device *device)
{
    struct cuda *cuda = cuda_of(device);
    struct ferry *ferry = &cuda->ferry;
    char *source = ferry->pinned + ferry->used, *inbox = ferry->inbox + ferry->used;
    ferry->used += round_up(ferry->bytes, ALIGNMENT);

    enum cudaMemcpyKind hop = cudaMemcpyHostToDevice;
    if (ferry->bytes >= LEAST_OVERLAPPED_BYTES) {
        cuda_check(cuda, cudaMemcpyAsync(inbox, source, ferry->bytes, hop, ferry->stream), "upload");
        cuda_check(cuda, cudaEventRecord(ferry->arrived, ferry->stream), "upload");
        cuda_check(cuda, cudaStreamWaitEvent(cuda->compute, ferry->arrived, 0), "upload");
        source = inbox;
        hop = cudaMemcpyDeviceToDevice;
    }
    cuda_check(cuda, cudaMemcpyAsync(ferry->destination, source, ferry->bytes, hop, cuda->compute), "upload");
}

enum status ferry_download(struct device *device, void *host, const void *source, size_t bytes,
                           struct error *err)
{
    struct cuda *cuda = cuda_of(device);
    if (bytes == 0)
        wait_for_device(cuda);

    for (size_t at = 0; at < bytes && cuda->status == STATUS_OK; at += RETURN_BYTES) {
        size_t length = size_min(RETURN_BYTES, bytes - at);
        cuda_check(cuda,
                   cudaMemcpyAsync(cuda->ferry.returns, (const char *)source + at, length,
                                   cudaMemcpyDeviceToHost, cuda->compute),
                   "download");
        wait_for_device(cuda);
        memcpy((char *)host + at, cuda->ferry.returns, length);
    }
    return cuda_status(cuda, err);
}
