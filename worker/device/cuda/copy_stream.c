/* Copies between host and device, and the one place where the host waits. */
#include "base/numbers.h"
#include "worker/device/cuda/cuda.h"

#include <assert.h>
#include <string.h>

enum { DOWNLOAD_BYTES = 4 << 20, ALIGNMENT = 256 };

/* Below this, a copy is over before a second stream would have paid for its two extra calls. */
enum { MIN_OVERLAPPED_BYTES = 32 << 10 };

void copy_stream_open(struct cuda *cuda)
{
    struct copy_stream *copy_stream = &cuda->copy_stream;
    void *downloads = NULL;
    cuda_check(cuda, cudaStreamCreateWithFlags(&copy_stream->stream, cudaStreamNonBlocking),
               "create a stream");
    cuda_check(cuda, cudaEventCreateWithFlags(&copy_stream->copied, cudaEventDisableTiming),
               "create an event");
    cuda_check(cuda, cudaMallocHost(&downloads, DOWNLOAD_BYTES), "allocate pinned memory");
    copy_stream->downloads = downloads;
}

void copy_stream_close(struct cuda *cuda)
{
    struct copy_stream *copy_stream = &cuda->copy_stream;
    cudaFreeHost(copy_stream->pinned);
    cudaFreeHost(copy_stream->downloads);
    if (copy_stream->copied)
        cudaEventDestroy(copy_stream->copied);
    if (copy_stream->stream)
        cudaStreamDestroy(copy_stream->stream);
}

enum status copy_stream_reserve(struct device *device, size_t bytes, struct error *err)
{
    struct cuda *cuda = cuda_of(device);
    struct copy_stream *copy_stream = &cuda->copy_stream;
    if (copy_stream->pinned && bytes <= copy_stream->capacity)
        return STATUS_OK;
    if (copy_stream->staging)
        device->ops->release(device, copy_stream->staging);
    cudaFreeHost(copy_stream->pinned);
    copy_stream->capacity = round_up(size_max(bytes, DEVICE_CHUNK_BYTES), ALIGNMENT);

    void *pinned = NULL, *staging = NULL;
    cuda_check(cuda, cudaMallocHost(&pinned, copy_stream->capacity), "allocate pinned memory");
    enum status status = device->ops->allocate(device, copy_stream->capacity, &staging, err);
    copy_stream->pinned = pinned;
    copy_stream->staging = staging;

    /* The device's staging memory is zeroed on `compute`, which the copy stream never waits for. */
    return status == STATUS_OK ? copy_stream_download(device, NULL, NULL, 0, err) : status;
}

/* Work that waits for a lost peer ends when NCCL's own thread aborts it. */
static void wait_for_device(struct cuda *cuda)
{
    cuda_check(cuda, cudaStreamSynchronize(cuda->compute), "run queued work");
    cuda->copy_stream.used = 0;
}

void *copy_stream_stage(struct device *device, void *destination, size_t bytes)
{
    struct cuda *cuda = cuda_of(device);
    struct copy_stream *copy_stream = &cuda->copy_stream;
    assert(bytes <= copy_stream->capacity);
    if (bytes > copy_stream->capacity - copy_stream->used)
        wait_for_device(cuda);

    copy_stream->destination = destination;
    copy_stream->bytes = bytes;
    return copy_stream->pinned + copy_stream->used;
}

/* Queued kernels may still be reading the destination. So a large copy first crosses the bus into the
 * device's staging memory, while they run, and is then copied to the destination on their stream. */
void copy_stream_upload(struct device *device)
{
    struct cuda *cuda = cuda_of(device);
    struct copy_stream *copy_stream = &cuda->copy_stream;
    char *source = copy_stream->pinned + copy_stream->used,
         *staging = copy_stream->staging + copy_stream->used;
    copy_stream->used += round_up(copy_stream->bytes, ALIGNMENT);

    enum cudaMemcpyKind kind = cudaMemcpyHostToDevice;
    if (copy_stream->bytes >= MIN_OVERLAPPED_BYTES) {
        cuda_check(cuda, cudaMemcpyAsync(staging, source, copy_stream->bytes, kind, copy_stream->stream),
                   "upload");
        cuda_check(cuda, cudaEventRecord(copy_stream->copied, copy_stream->stream), "upload");
        cuda_check(cuda, cudaStreamWaitEvent(cuda->compute, copy_stream->copied, 0), "upload");
        source = staging;
        kind = cudaMemcpyDeviceToDevice;
    }
    cuda_check(cuda,
               cudaMemcpyAsync(copy_stream->destination, source, copy_stream->bytes, kind, cuda->compute),
               "upload");
}

enum status copy_stream_download(struct device *device, void *host, const void *source, size_t bytes,
                                 struct error *err)
{
    struct cuda *cuda = cuda_of(device);
    if (bytes == 0)
        wait_for_device(cuda);

    for (size_t at = 0; at < bytes && cuda->status == STATUS_OK; at += DOWNLOAD_BYTES) {
        size_t length = size_min(DOWNLOAD_BYTES, bytes - at);
        cuda_check(cuda,
                   cudaMemcpyAsync(cuda->copy_stream.downloads, (const char *)source + at, length,
                                   cudaMemcpyDefault, cuda->compute),
                   "download");
        wait_for_device(cuda);
        memcpy((char *)host + at, cuda->copy_stream.downloads, length);
    }
    return cuda_status(cuda, err);
}
