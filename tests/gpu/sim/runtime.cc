/* Devices, streams and events. */
#include "tests/gpu/sim/sim.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <sstream>
#include <string>
#include <vector>

struct CUstream_st {
    struct item {
        sim::work run;      /* or else, a wait until */
        CUstream_st *other; /* has finished */
        long count;         /* items */
    };
    int number;
    std::deque<item> items;
    long queued, finished;
    bool was_polled;
};

struct CUevent_st {
    cudaStream_t stream;
    long count;
};

namespace
{

std::deque<CUstream_st>
    all_streams; /* one that is destroyed still finishes its work, which others may await */
std::vector<cudaStream_t> streams;
long waits;

/* Runs a stream until it has finished `count` items. It runs another only to get past a wait. */
bool advance(cudaStream_t stream, long count)
{
    for (; stream->finished < count; stream->finished++) {
        const auto &next = stream->items.front();
        if (!(next.run ? next.run() : advance(next.other, next.count)))
            return false;
        stream->items.pop_front();
    }
    return true;
}

/* As CUDA reads CUDA_VISIBLE_DEVICES: up to the first entry that names nothing, and one MIG instance at most.
 */
std::vector<long> visible_gpus()
{
    const char *variable = getenv("CUDA_VISIBLE_DEVICES");
    std::istringstream entries(variable ? variable : "0,1,2,3,4,5,6,7");
    std::vector<long> gpus;
    for (std::string entry; std::getline(entries >> std::ws, entry, ',');) {
        bool is_mig = entry.rfind("MIG-", 0) == 0, is_uuid = is_mig || entry.rfind("GPU-", 0) == 0;
        long gpu = entry.size() > (is_uuid ? 4 : 0) ? entry[is_uuid ? 4 : 0] - '0' : -1;
        if (gpu < 0 || gpu >= sim::setting("SIM_GPUS", 4) || (is_mig && !gpus.empty()))
            break;
        gpus.push_back(gpu);
    }
    return gpus;
}

__attribute__((destructor)) void print_counts()
{
    if (sim::setting("SIM_COUNT", 0) && waits > 0)
        printf("waits %ld allocations %ld\n", waits, sim::allocations);
}

} // namespace

void sim::die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("simulated CUDA: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    va_end(arguments);
    abort();
}

long sim::setting(const char *name, long fallback)
{
    const char *value = getenv(name);
    return value ? strtol(value, nullptr, 10) : fallback;
}

void sim::enqueue(cudaStream_t stream, work item)
{
    if (!stream)
        die("the default stream would order nothing here");
    stream->items.push_back({std::move(item), nullptr, 0});
    stream->queued++;
}

cudaError_t cudaDriverGetVersion(int *driverVersion)
{
    *driverVersion = static_cast<int>(sim::setting("SIM_DRIVER", CUDART_VERSION));
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    if (sim::setting("SIM_DRIVER", CUDART_VERSION) / 1000 < CUDART_VERSION / 1000)
        return cudaErrorInsufficientDriver; /* and the count is not written */
    *count = static_cast<int>(visible_gpus().size());
    return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int device)
{
    return static_cast<size_t>(device) < visible_gpus().size() ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *prop, int device)
{
    size_t free_bytes;
    snprintf(prop->name, sizeof prop->name, "Simulated GPU %ld",
             visible_gpus().at(static_cast<size_t>(device)));
    prop->major = static_cast<int>(sim::setting("SIM_MAJOR", 9));
    return cudaMemGetInfo(&free_bytes, &prop->totalGlobalMem);
}

cudaError_t cudaGetLastError()
{
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error)
{
    return error == cudaErrorNoDevice ? "no CUDA-capable device is detected" : "a simulated error";
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority)
{
    *leastPriority = 0;
    *greatestPriority = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned /*flags*/)
{
    all_streams.push_back({static_cast<int>(all_streams.size()), {}, 0, 0, false});
    streams.push_back(*pStream = &all_streams.back());
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned flags, int /*priority*/)
{
    return cudaStreamCreateWithFlags(pStream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    streams.erase(std::find(streams.begin(), streams.end(), stream));
    return cudaSuccess;
}

/* The first poll never finds work done, so that code which does not loop is caught. */
cudaError_t cudaStreamQuery(cudaStream_t stream)
{
    if (!stream->was_polled && !stream->items.empty()) {
        stream->was_polled = true;
        return cudaErrorNotReady;
    }

    sim::unlock_memory(true);
    for (cudaStream_t other : streams)
        if (other != stream && waits % 2 == 1)
            advance(other, other->queued);
    bool is_done = advance(stream, stream->queued);
    sim::unlock_memory(false);

    stream->was_polled = !is_done;
    waits += is_done;
    return is_done ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned /*flags*/)
{
    *event = new CUevent_st{};
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    *event = {stream, stream->queued};
    return cudaSuccess;
}

/* It waits for the event as it is recorded now, whatever is recorded later. */
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/)
{
    const char *forgotten = getenv("SIM_FORGET");
    if (!event->stream ||
        (forgotten &&
         std::to_string(stream->number) + "," + std::to_string(event->stream->number) == forgotten))
        return cudaSuccess;
    stream->items.push_back({nullptr, event->stream, event->count});
    stream->queued++;
    return cudaSuccess;
}
