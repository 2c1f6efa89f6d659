/* Streams and events. */
#include "tests/gpu/sim/sim.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <sched.h>
#include <string>
#include <unistd.h>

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

sim::counters sim::counts;

namespace
{

std::mutex lock;                 /* over the streams, since NCCL queues work from whichever thread polls it */
std::deque<CUstream_st> streams; /* one that is destroyed still finishes its work, which others may await */
CUstream_st default_stream = {-1, {}, 0, 0, false};

cudaStream_t resolve(cudaStream_t stream)
{
    if (!stream && !sim::is_eager())
        sim::die("the default stream would order nothing here");
    return stream ? stream : &default_stream;
}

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

/* Other streams move too if this one cannot, since a peer may be waiting for them. */
bool poll(cudaStream_t stream, long count)
{
    std::lock_guard<std::mutex> guard(lock);
    if (stream->finished >= count || sim::is_hung())
        return stream->finished >= count;

    sim::unlock_memory(true);
    bool is_done = sim::counts.waits % 2 == 0 && advance(stream, count);
    for (auto &other : streams)
        if (!is_done && &other != stream)
            advance(&other, other.queued);
    is_done = advance(stream, count);
    sim::unlock_memory(false);
    return is_done;
}

cudaError_t block(cudaStream_t stream, long count)
{
    constexpr int QUICK_POLLS = 20, SLEEP_US = 200;
    cudaError_t result = sim::begin_call();
    for (int polls = 0; result == cudaSuccess && !poll(stream, count); polls++)
        polls < QUICK_POLLS ? sched_yield() : usleep(SLEEP_US);
    return result;
}

void add(cudaStream_t stream, CUstream_st::item item)
{
    {
        std::lock_guard<std::mutex> guard(lock);
        stream->items.push_back(std::move(item));
        stream->queued++;
    }
    if (stream == &default_stream)
        block(stream, stream->queued);
}

__attribute__((destructor)) void print_counts()
{
    const sim::counters &counts = sim::counts;
    if (sim::setting("SIM_COUNT", 0) && counts.waits > 0)
        printf("waits %ld allocations %ld launches %ld nccl %ld peak %zu parked %zu\n", counts.waits,
               counts.allocations, counts.launches, counts.nccl, counts.peak, counts.parked);
}

} // namespace

void sim::await_room(cudaStream_t stream)
{
    static const long room = setting("SIM_QUEUE", 1024);
    block(resolve(stream), resolve(stream)->queued + 1 - room);
}

void sim::append(cudaStream_t stream, work item)
{
    counts.launches++;
    add(resolve(stream), {std::move(item), nullptr, 0});
}

void sim::enqueue(cudaStream_t stream, work item)
{
    await_room(stream);
    append(stream, is_dry() ? work([] { return true; }) : std::move(item));
}

cudaError_t sim::synchronize_device()
{
    cudaError_t result = begin_call();
    for (auto &stream : streams)
        result = result == cudaSuccess ? cudaStreamSynchronize(&stream) : result;
    return result;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority)
{
    *leastPriority = 0;
    *greatestPriority = -5;
    return sim::begin_call();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned /*flags*/)
{
    if (cudaError_t error = sim::begin_call())
        return error;

    std::lock_guard<std::mutex> guard(lock);
    streams.push_back({static_cast<int>(streams.size()), {}, 0, 0, false});
    *pStream = &streams.back();
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned flags, int /*priority*/)
{
    return cudaStreamCreateWithFlags(pStream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t /*stream*/)
{
    return sim::begin_call();
}

/* The first poll never finds work done, so that code which does not loop is caught. */
cudaError_t cudaStreamQuery(cudaStream_t stream)
{
    cudaError_t result = sim::begin_call();
    if (result != cudaSuccess || !stream || stream->finished == stream->queued)
        return result;

    bool is_done = stream->was_polled && poll(stream, stream->queued);
    stream->was_polled = !is_done;
    sim::counts.waits += is_done;
    return is_done ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    stream = resolve(stream);
    bool has_work = stream->finished < stream->queued;
    cudaError_t result = block(stream, stream->queued);
    sim::counts.waits += has_work;
    return result;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned /*flags*/)
{
    cudaError_t result = sim::begin_call();
    if (result == cudaSuccess)
        *event = new CUevent_st{};
    return result;
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    delete event;
    return sim::begin_call();
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    cudaError_t result = sim::begin_call();
    if (result == cudaSuccess)
        *event = {resolve(stream), resolve(stream)->queued};
    return result;
}

/* It waits for the event as it is recorded now, whatever is recorded later. */
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/)
{
    if (cudaError_t error = sim::begin_call())
        return error;

    const char *forgotten = getenv("SIM_FORGET");
    stream = resolve(stream);
    if (event->stream &&
        !(forgotten &&
          std::to_string(stream->number) + "," + std::to_string(event->stream->number) == forgotten))
        add(stream, {nullptr, event->stream, event->count});
    return cudaSuccess;
}
