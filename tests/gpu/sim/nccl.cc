/* Non-blocking NCCL between processes, through one shared segment that the unique id names. */
#include "tests/gpu/sim/sim.h"

extern "C" {
#include "base/floats.h"
#include "worker/collective/shm/segment.h"
}

#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstring>
#include <memory>
#include <unistd.h>
#include <utility>
#include <vector>

namespace
{

constexpr size_t MAX_RANKS = 8, MAX_BYTES = 32 << 20;

enum kind { REDUCE_SCATTER, ALL_GATHER, ALL_REDUCE, BROADCAST };

struct call {
    size_t kind, count, size, root, type;
};

struct rank_slot {
    std::atomic<pid_t> pid;
    std::atomic<long> posted, consumed; /* collectives */
    call what;
    std::atomic<int> p2p_peer; /* a rank plus 1 */
    size_t p2p_bytes;
    alignas(8) char data[MAX_BYTES], p2p_data[MAX_BYTES];
};

segment created; /* by ncclGetUniqueId */
std::vector<sim::work> grouped;
ncclComm_t group_communicator;
cudaStream_t group_stream;

} // namespace

struct ncclComm {
    segment memory;
    rank_slot *slots;
    size_t rank, world;
    long issued;
    std::shared_ptr<bool> is_aborted;

    /* The call in progress, which reaches its stream only after some polls. */
    sim::work pending;
    cudaStream_t stream;
    int polls_left;

    bool all(const std::function<bool(const rank_slot &)> &holds) const
    {
        return std::all_of(slots, slots + world, holds);
    }
};

namespace
{

ncclResult_t begin(ncclComm_t comm, cudaStream_t stream, sim::work work)
{
    if (comm->polls_left > 0)
        sim::die("an NCCL call while the one before is in progress");
    comm->pending = [work = std::move(work), is_aborted = comm->is_aborted] { return *is_aborted || work(); };
    comm->stream = stream;
    comm->polls_left = 2;
    return ncclInProgress;
}

/* From the last rank down: NCCL promises no order. */
template <class Number> void sum(const ncclComm &comm, void *out, size_t first, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        Number total = 0;
        for (size_t rank = comm.world; rank-- > 0;)
            total += reinterpret_cast<const Number *>(comm.slots[rank].data)[first + i];
        static_cast<Number *>(out)[i] = total;
    }
}

/* As a ring does, it rounds after every addition. */
void sum_halves(const ncclComm &comm, bool is_bfloat, void *out, size_t first, size_t count)
{
    auto widen = is_bfloat ? float_from_bfloat : float_from_half;
    for (size_t i = 0; i < count; i++) {
        uint16_t total = 0;
        for (size_t rank = comm.world; rank-- > 0;)
            total = (is_bfloat ? bfloat_from_float : half_from_float)(
                widen(total) + widen(reinterpret_cast<const uint16_t *>(comm.slots[rank].data)[first + i]));
        static_cast<uint16_t *>(out)[i] = total;
    }
}

void combine(const ncclComm &comm, const call &what, char *out)
{
    if (!comm.all([&](const rank_slot &peer) { return memcmp(&peer.what, &what, sizeof what) == 0; }))
        sim::die("NCCL ranks disagree about a collective or its count");

    size_t bytes = what.count * what.size, first = what.kind == REDUCE_SCATTER ? comm.rank * what.count : 0;
    if (what.kind == BROADCAST)
        memcpy(out, comm.slots[what.root].data, bytes);
    else if (what.kind == ALL_GATHER)
        for (size_t rank = 0; rank < comm.world; rank++)
            memcpy(out + rank * bytes, comm.slots[rank].data, bytes);
    else if (what.size == 2)
        sum_halves(comm, what.type == ncclBfloat16, out, first, what.count);
    else
        (what.size == sizeof(float) ? sum<float> : sum<double>)(comm, out, first, what.count);
}

ncclResult_t collective(kind which, const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t type,
                        int root, ncclComm_t comm, cudaStream_t stream)
{
    call what = {which, count,
                 type == ncclFloat64   ? 8U
                 : type == ncclFloat32 ? 4U
                 : type == ncclUint8   ? 1U
                                       : 2U,
                 static_cast<size_t>(root), type};
    const char *in = static_cast<const char *>(sendbuff);
    char *out = static_cast<char *>(recvbuff);
    size_t part = count * what.size, whole = part * comm->world, ours = part * comm->rank;
    size_t read = which == REDUCE_SCATTER ? whole : part, written = which == ALL_GATHER ? whole : part;
    sim::require_device(in, read, "NCCL's send buffer");
    sim::require_device(out, written, "NCCL's receive buffer");

    bool overlap = in < out + written && out < in + read;
    if (overlap && !(which == REDUCE_SCATTER ? out == in + ours
                     : which == ALL_GATHER   ? in == out + ours
                                             : in == out))
        sim::die("NCCL's buffers overlap, but not as its in-place rule says");
    if (read > MAX_BYTES)
        sim::die("a collective is too large to simulate");
    if (count == 0)
        return ncclSuccess; /* as NCCL does, so it is no barrier */

    return begin(comm, stream, [=, number = ++comm->issued] {
        rank_slot &self = comm->slots[comm->rank];
        if (self.posted < number) {
            memcpy(self.data, in, read);
            self.what = what;
            self.posted = number;
        }
        if (self.consumed < number &&
            comm->all([=](const rank_slot &peer) { return peer.posted >= number; })) {
            combine(*comm, what, out);
            self.consumed = number;
        }
        return comm->all([=](const rank_slot &peer) { return peer.consumed >= number; });
    });
}

} // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId)
{
    error err;
    segment_name name;
    segment_close(&created);
    if (segment_create(MAX_RANKS * sizeof(rank_slot), &created, &name, &err) != STATUS_OK)
        return ncclSystemError;
    *uniqueId = {};
    memcpy(uniqueId, &name, sizeof name);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config)
{
    if (config->blocking != 0 || static_cast<size_t>(nranks) > MAX_RANKS)
        sim::die("only non-blocking communicators of up to %zu ranks are simulated", MAX_RANKS);

    error err;
    segment_name name;
    segment memory;
    memcpy(&name, &commId, sizeof name);
    if (segment_open(&name, &memory, &err) != STATUS_OK)
        return ncclRemoteError;

    *comm = new ncclComm{memory,
                         reinterpret_cast<rank_slot *>(memory.bytes),
                         static_cast<size_t>(rank),
                         static_cast<size_t>(nranks),
                         0,
                         std::make_shared<bool>(),
                         nullptr,
                         nullptr,
                         1};
    (*comm)->slots[rank].pid = getpid();
    return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError)
{
    if (!comm->all([](const rank_slot &peer) { return peer.pid == 0 || kill(peer.pid, 0) == 0; })) {
        *asyncError = ncclRemoteError;
        return ncclSuccess;
    }

    bool has_met = comm->all([](const rank_slot &peer) { return peer.pid != 0; });
    if (has_met && comm->polls_left > 0 && --comm->polls_left == 0 && comm->pending)
        sim::enqueue(comm->stream, comm->pending);
    *asyncError = comm->polls_left > 0 ? ncclInProgress : ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    *comm->is_aborted = true;
    segment_close(&comm->memory);
    delete comm;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    return result == ncclRemoteError ? "remote process exited or there was a network error"
                                     : "a simulated error";
}

const char *ncclGetLastError(ncclComm_t /*comm*/)
{
    return "no details";
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t /*op*/, ncclComm_t comm,
                               cudaStream_t stream)
{
    return collective(REDUCE_SCATTER, sendbuff, recvbuff, recvcount, datatype, 0, comm, stream);
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream)
{
    return collective(ALL_GATHER, sendbuff, recvbuff, sendcount, datatype, 0, comm, stream);
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                           ncclRedOp_t /*op*/, ncclComm_t comm, cudaStream_t stream)
{
    return collective(ALL_REDUCE, sendbuff, recvbuff, count, datatype, 0, comm, stream);
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                           int root, ncclComm_t comm, cudaStream_t stream)
{
    return collective(BROADCAST, sendbuff, recvbuff, count, datatype, root, comm, stream);
}

/* Sends and receives are simulated only inside a group, and of bytes. */

ncclResult_t ncclGroupStart()
{
    grouped.clear();
    return ncclSuccess;
}

static ncclResult_t add_to_group(const void *buffer, size_t count, ncclComm_t comm, cudaStream_t stream,
                                 sim::work side)
{
    sim::require_device(buffer, count, "NCCL's buffer");
    grouped.push_back(std::move(side));
    group_communicator = comm;
    group_stream = stream;
    return ncclSuccess;
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t /*datatype*/, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    return add_to_group(sendbuff, count, comm, stream, [=, is_posted = false]() mutable {
        rank_slot &self = comm->slots[comm->rank];
        if (!std::exchange(is_posted, true)) {
            memcpy(self.p2p_data, sendbuff, self.p2p_bytes = count);
            self.p2p_peer = peer + 1;
        }
        return self.p2p_peer == 0;
    });
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t /*datatype*/, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return add_to_group(recvbuff, count, comm, stream, [=, is_here = false]() mutable {
        rank_slot &sender = comm->slots[peer];
        if (!is_here && sender.p2p_peer == static_cast<int>(comm->rank) + 1) {
            if (sender.p2p_bytes != count)
                sim::die("ncclSend and ncclRecv disagree about a count");
            memcpy(recvbuff, sender.p2p_data, count);
            sender.p2p_peer = 0;
            is_here = true;
        }
        return is_here;
    });
}

ncclResult_t ncclGroupEnd()
{
    if (grouped.empty())
        return ncclSuccess;
    return begin(group_communicator, group_stream, [sides = grouped] {
        size_t done = 0;
        for (const auto &side : sides)
            done += side();
        return done == sides.size();
    });
}
