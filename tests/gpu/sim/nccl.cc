/* NCCL's calls, for non-blocking communicators. The unique id names the segment that the ranks share. */
#include "tests/gpu/sim/nccl_kernels.h"

extern "C" {
#include "worker/collective/shm/segment.h"
}

#include <csignal>
#include <cstring>
#include <deque>
#include <memory>
#include <sched.h>
#include <string>
#include <unistd.h>
#include <utility>

struct ncclComm {
    std::shared_ptr<segment> memory; /* which its queued work shares; null once it is aborted */
    sim::ranks group;
    long collectives, launches;
    std::atomic<bool> is_in_call;

    /* The launch in progress, which reaches its stream only after some polls. */
    sim::work pending;
    cudaStream_t stream;
    int polls_left;
};

namespace
{

segment created;                    /* by ncclGetUniqueId */
std::deque<ncclComm> communicators; /* none is freed, so that a use after an abort is caught */
const char *last_error = "no details";

/* The group of calls that is open. */
struct {
    int depth;
    std::vector<sim::transfer> transfers;
    cudaStream_t stream;
} grouped;
std::atomic<ncclComm_t> grouped_on;

/* Lives for the length of a call on a communicator. */
class exclusive_call
{
public:
    explicit exclusive_call(ncclComm_t comm) : is_inside(comm->is_in_call)
    {
        if (is_inside.exchange(true))
            sim::die("two threads use one NCCL communicator at once");
        if (!comm->memory)
            sim::die("an NCCL call on a communicator that has been aborted");
        sched_yield(); /* to give another thread its chance */
    }

    ~exclusive_call()
    {
        is_inside = false;
    }

private:
    std::atomic<bool> &is_inside;
};

/* The pause only makes a test harsher: the peers get as far as they can before they hear of the death. */
void die_if_chosen(const sim::ranks &group, long launch)
{
    constexpr int PAUSE_US = 100000;
    const char *chosen = getenv("SIM_KILL");
    if (!chosen || std::to_string(group.rank) + "," + std::to_string(launch) != chosen || !sim::may_strike())
        return;

    if (!sim::setting("SIM_SILENT", 0)) {
        group.slots[group.rank].has_aborted = true;
        usleep(PAUSE_US);
    }
    raise(SIGKILL);
}

/* A GPU that hangs never gets past freeing NCCL's memory. */
void await_peers_aborts(const sim::ranks &group)
{
    constexpr int SLEEP_US = 1000;
    auto has_let_go = [](const sim::rank_slot &peer) {
        return peer.pid == 0 || peer.has_disconnected || kill(peer.pid, 0) != 0;
    };
    group.slots[group.rank].has_disconnected = !sim::is_hung();
    while (!group.all(has_let_go))
        usleep(SLEEP_US);
}

ncclResult_t launch()
{
    std::vector<sim::transfer> transfers = std::exchange(grouped.transfers, {});
    ncclComm_t comm = grouped_on.exchange(nullptr);
    if (transfers.empty())
        return ncclSuccess;
    if (sim::begin_call() != cudaSuccess)
        return ncclUnhandledCudaError;

    size_t free_bytes = 0, total = 0;
    cudaMemGetInfo(&free_bytes, &total);
    if (comm->launches == 0 && free_bytes < static_cast<size_t>(sim::setting("SIM_NCCL_MEMORY", 0))) {
        last_error = "out of memory";
        return ncclUnhandledCudaError;
    }

    comm->pending = [transfers, memory = comm->memory, group = comm->group, number = ++comm->launches,
                     has_begun = false]() mutable {
        if (!std::exchange(has_begun, true))
            die_if_chosen(group, number);
        return sim::run_transfers(group, transfers);
    };
    comm->stream = grouped.stream;
    comm->polls_left = 2;
    sim::counts.nccl++;
    return ncclInProgress;
}

ncclResult_t add(ncclComm_t comm, cudaStream_t stream, sim::transfer transfer)
{
    if (comm->polls_left > 0)
        sim::die("an NCCL call while the one before is in progress");
    grouped.transfers.push_back(std::move(transfer));
    grouped_on = comm;
    grouped.stream = stream;
    return grouped.depth > 0 ? ncclSuccess : launch();
}

size_t size_of(ncclDataType_t type)
{
    return type == ncclFloat64 ? 8 : type == ncclFloat32 ? 4 : type == ncclUint8 ? 1 : 2;
}

ncclResult_t collective(sim::collective_kind kind, const void *sendbuff, void *recvbuff, size_t count,
                        ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream)
{
    exclusive_call guard(comm);
    if (count == 0)
        return ncclSuccess; /* as NCCL does, so it is no barrier */
    sim::collective_call call = {kind, count, size_of(type), static_cast<size_t>(root), type};
    return add(comm, stream,
               sim::collective_transfer(comm->group, call, ++comm->collectives, sendbuff, recvbuff));
}

} // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId)
{
    if (!getenv("NCCL_SOCKET_IFNAME")) {
        last_error = "without NCCL_SOCKET_IFNAME, it has chosen an interface that its peers cannot reach";
        return ncclInvalidUsage;
    }

    error err;
    segment_name name;
    segment_close(&created);
    if (segment_create(sim::MAX_RANKS * sizeof(sim::rank_slot), &created, &name, &err) != STATUS_OK)
        return ncclSystemError;
    *uniqueId = {};
    memcpy(uniqueId, &name, sizeof name);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config)
{
    if (config->blocking != 0 || static_cast<size_t>(nranks) > sim::MAX_RANKS)
        sim::die("only non-blocking communicators of up to %zu ranks are simulated", sim::MAX_RANKS);
    if (sim::begin_call() != cudaSuccess)
        return ncclUnhandledCudaError;

    error err;
    segment_name name;
    std::shared_ptr<segment> memory(new segment{}, [](segment *each) {
        segment_close(each);
        delete each;
    });
    memcpy(&name, &commId, sizeof name);
    if (segment_open(&name, memory.get(), &err) != STATUS_OK)
        return ncclRemoteError;

    sim::ranks group = {reinterpret_cast<sim::rank_slot *>(memory->bytes), static_cast<size_t>(rank),
                        static_cast<size_t>(nranks)};
    group.slots[rank].pid = getpid();
    *comm = &communicators.emplace_back();
    (*comm)->memory = memory;
    (*comm)->group = group;
    (*comm)->polls_left = 1;
    return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError)
{
    exclusive_call guard(comm);
    if (sim::setting("SIM_NCCL_ERRORS", 0) && !comm->group.all([](const sim::rank_slot &peer) {
            return peer.pid == 0 || kill(peer.pid, 0) == 0;
        })) {
        *asyncError = ncclRemoteError;
        return ncclSuccess;
    }

    bool has_met = comm->group.all([](const sim::rank_slot &peer) { return peer.pid != 0; });
    if (has_met && comm->polls_left > 0 && --comm->polls_left == 0 && comm->pending)
        sim::append(comm->stream, std::exchange(comm->pending, nullptr));
    *asyncError = comm->polls_left > 0 ? ncclInProgress : ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    exclusive_call guard(comm);
    if (grouped_on == comm)
        sim::die("ncclCommAbort inside a group of calls");
    comm->group.slots[comm->group.rank].has_aborted = true;
    if (sim::setting("SIM_ABORT_WAITS", 0))
        await_peers_aborts(comm->group);
    comm->pending = nullptr;
    comm->memory = nullptr;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    return result == ncclRemoteError ? "remote process exited or there was a network error"
                                     : "a simulated error";
}

const char *ncclGetLastError(ncclComm_t /*comm*/)
{
    return last_error;
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t /*op*/, ncclComm_t comm,
                               cudaStream_t stream)
{
    return collective(sim::REDUCE_SCATTER, sendbuff, recvbuff, recvcount, datatype, 0, comm, stream);
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream)
{
    return collective(sim::ALL_GATHER, sendbuff, recvbuff, sendcount, datatype, 0, comm, stream);
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                           ncclRedOp_t /*op*/, ncclComm_t comm, cudaStream_t stream)
{
    return collective(sim::ALL_REDUCE, sendbuff, recvbuff, count, datatype, 0, comm, stream);
}

ncclResult_t ncclReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t /*op*/, int root, ncclComm_t comm, cudaStream_t stream)
{
    return collective(sim::REDUCE, sendbuff, recvbuff, count, datatype, root, comm, stream);
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                           int root, ncclComm_t comm, cudaStream_t stream)
{
    return collective(sim::BROADCAST, sendbuff, recvbuff, count, datatype, root, comm, stream);
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    exclusive_call guard(comm);
    return add(
        comm, stream,
        sim::send_transfer(comm->group, static_cast<size_t>(peer), sendbuff, count * size_of(datatype)));
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    exclusive_call guard(comm);
    return add(
        comm, stream,
        sim::receive_transfer(comm->group, static_cast<size_t>(peer), recvbuff, count * size_of(datatype)));
}

ncclResult_t ncclGroupStart()
{
    grouped.depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd()
{
    return --grouped.depth > 0 ? ncclSuccess : launch();
}
