#include "tests/gpu/sim/nccl_kernels.h"

#include "base/floats.h"

#include <algorithm>
#include <cstring>

namespace sim
{
namespace
{

constexpr size_t COLLECTIVE_CHANNEL = 2 * MAX_RANKS; /* before it, a send and a receive for each peer */

/* From the last rank down: NCCL promises no order. */
template <class Number> void sum(const ranks &group, void *out, size_t first, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        Number total = 0;
        for (size_t rank = group.world; rank-- > 0;)
            total += reinterpret_cast<const Number *>(group.slots[rank].data)[first + i];
        static_cast<Number *>(out)[i] = total;
    }
}

/* As a ring does, it rounds after every addition. */
void sum_halves(const ranks &group, bool is_bfloat, void *out, size_t first, size_t count)
{
    auto widen = is_bfloat ? float_from_bfloat : float_from_half;
    for (size_t i = 0; i < count; i++) {
        uint16_t total = 0;
        for (size_t rank = group.world; rank-- > 0;)
            total = (is_bfloat ? bfloat_from_float : half_from_float)(
                widen(total) + widen(reinterpret_cast<const uint16_t *>(group.slots[rank].data)[first + i]));
        static_cast<uint16_t *>(out)[i] = total;
    }
}

void combine(const ranks &group, const collective_call &call, char *out)
{
    if (!group.all([&](const rank_slot &peer) { return memcmp(&peer.call, &call, sizeof call) == 0; }))
        die("NCCL ranks disagree about a collective or its count");

    size_t bytes = call.count * call.size, first = call.kind == REDUCE_SCATTER ? group.rank * call.count : 0;
    if (call.kind == BROADCAST)
        memcpy(out, group.slots[call.root].data, bytes);
    else if (call.kind == REDUCE && group.rank != static_cast<size_t>(call.root))
        return;
    else if (call.kind == ALL_GATHER)
        for (size_t rank = 0; rank < group.world; rank++)
            memcpy(out + rank * bytes, group.slots[rank].data, bytes);
    else if (call.size == 2)
        sum_halves(group, call.type == ncclBfloat16, out, first, call.count);
    else
        (call.size == sizeof(float) ? sum<float> : sum<double>)(group, out, first, call.count);
}

void check_in_place(const ranks &group, const collective_call &call, const char *in, size_t read,
                    const char *out, size_t written)
{
    size_t ours = call.count * call.size * group.rank;
    bool overlap = in < out + written && out < in + read;
    if (overlap && !(call.kind == REDUCE_SCATTER ? out == in + ours
                     : call.kind == ALL_GATHER   ? in == out + ours
                                                 : in == out))
        die("NCCL's buffers overlap, but not as its in-place rule says");
}

} // namespace

bool ranks::all(const std::function<bool(const rank_slot &)> &holds) const
{
    return std::all_of(slots, slots + world, holds);
}

transfer collective_transfer(ranks group, const collective_call &call, long number, const void *in, void *out)
{
    size_t part = call.count * call.size, whole = part * group.world;
    size_t read = call.kind == REDUCE_SCATTER ? whole : part,
           written = call.kind == ALL_GATHER ? whole : part;
    require_device(in, read, "NCCL's send buffer");
    require_device(out, written, "NCCL's receive buffer");
    check_in_place(group, call, static_cast<const char *>(in), read, static_cast<char *>(out), written);
    if (read > MAX_COLLECTIVE_BYTES && !is_dry())
        die("a collective is too large to simulate");

    work run = [=] {
        rank_slot &self = group.slots[group.rank];
        if (self.posted < number) {
            memcpy(self.data, in, read);
            self.call = call;
            self.posted = number;
        }
        if (self.consumed < number &&
            group.all([=](const rank_slot &peer) { return peer.posted >= number; })) {
            combine(group, call, static_cast<char *>(out));
            self.consumed = number;
        }
        return group.all([=](const rank_slot &peer) { return peer.consumed >= number; });
    };
    return {COLLECTIVE_CHANNEL, run, out, written, false};
}

/* It ends only when all has been received, as a large send does. */
transfer send_transfer(ranks group, size_t peer, const void *buffer, size_t bytes)
{
    require_device(buffer, bytes, "NCCL's send buffer");
    work run = [=, sent = size_t{0}]() mutable {
        mailbox &box = group.slots[group.rank].to[peer];
        if (box.filled > 0 || sent == bytes)
            return box.filled == 0;

        size_t length = std::min(bytes - sent, MAILBOX_BYTES);
        memcpy(box.data, static_cast<const char *>(buffer) + sent, length);
        box.message_bytes = bytes;
        box.filled = length;
        sent += length;
        return false;
    };
    return {2 * peer, run, nullptr, 0, false};
}

transfer receive_transfer(ranks group, size_t peer, void *buffer, size_t bytes)
{
    require_device(buffer, bytes, "NCCL's receive buffer");
    work run = [=, received = size_t{0}]() mutable {
        mailbox &box = group.slots[peer].to[group.rank];
        size_t length = box.filled;
        if (length > 0 && received < bytes) {
            if (box.message_bytes != bytes)
                die("ncclSend and ncclRecv disagree about a count");
            memcpy(static_cast<char *>(buffer) + received, box.data, length);
            received += length;
            box.filled = 0;
        }
        return received == bytes;
    };
    return {2 * peer + 1, run, buffer, bytes, false};
}

/* The rubbish is small numbers on even ranks, which no check for NaNs would notice, and NaNs on odd ones. */
bool run_transfers(ranks group, std::vector<transfer> &transfers)
{
    bool is_spoilt = !group.all([](const rank_slot &peer) { return !peer.has_aborted; });
    std::vector<bool> is_busy(COLLECTIVE_CHANNEL + 1);
    for (transfer &each : transfers) {
        if (each.is_done || is_busy[each.channel])
            continue;
        if (is_spoilt && each.receive_bytes > 0)
            memset(each.receive_buffer, group.rank % 2 ? 0xFF : 0x3C, each.receive_bytes);
        each.is_done = is_spoilt || is_dry() || each.run();
        is_busy[each.channel] = !each.is_done;
    }
    return std::find(is_busy.begin(), is_busy.end(), true) == is_busy.end();
}

} // namespace sim
