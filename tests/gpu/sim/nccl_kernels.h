/* What NCCL's kernels do, between processes that share one segment. */
#pragma once

#include "tests/gpu/sim/sim.h"

#include <nccl.h>

#include <atomic>
#include <sys/types.h>
#include <vector>

namespace sim
{

constexpr size_t MAX_RANKS = 8, MAX_COLLECTIVE_BYTES = 32 << 20, MAILBOX_BYTES = 256 << 10;

enum collective_kind { REDUCE_SCATTER, ALL_GATHER, ALL_REDUCE, REDUCE, BROADCAST };

/* Ranks must agree on all of it. */
struct collective_call {
    size_t kind, count, size, root, type;
};

struct mailbox {
    std::atomic<size_t> filled;
    size_t message_bytes;
    char data[MAILBOX_BYTES];
};

/* One rank's part of the segment. */
struct rank_slot {
    std::atomic<pid_t> pid;
    std::atomic<bool> has_aborted, has_disconnected;
    std::atomic<long> posted, consumed; /* collectives */
    collective_call call;
    alignas(8) char data[MAX_COLLECTIVE_BYTES];
    mailbox to[MAX_RANKS];
};

struct ranks {
    rank_slot *slots;
    size_t rank, world;

    bool all(const std::function<bool(const rank_slot &)> &holds) const;
};

/* One call's share of a launch. Those of one channel run in order, and channels side by side. */
struct transfer {
    size_t channel;
    work run;
    void *receive_buffer;
    size_t receive_bytes;
    bool is_done;
};

/* `number` counts the communicator's collectives from 1. */
transfer collective_transfer(ranks group, const collective_call &call, long number, const void *in,
                             void *out);
transfer send_transfer(ranks group, size_t peer, const void *buffer, size_t bytes);
transfer receive_transfer(ranks group, size_t peer, void *buffer, size_t bytes);

/* Takes a launch as far as it can go, and returns whether it has ended. */
bool run_transfers(ranks group, std::vector<transfer> &transfers);

} // namespace sim
