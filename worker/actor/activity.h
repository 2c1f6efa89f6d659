/* What a worker does while it shows no progress, from the kernel's counts for it and its descendants. This is
 * how the scheduler tells slow code from stuck code, without any help from that code. */
#pragma once

#include "rpc/proto/scheduler.pb-c.h"

#include <sys/types.h>

/* A zeroed one is ready. */
struct activity_meter {
    uint64_t progress;   /* as of the latest heartbeat */
    int64_t measured_at; /* 0 unless the rest is of that heartbeat */
    int64_t cpu_ns, bytes;
    int64_t own_bytes; /* of the thread that runs the call, and of descendants */
};

/* Sets the heartbeat's activity. It has its progress, and ACTIVITY_WAITING if the worker is in a collective.
 */
void activity_measure(struct activity_meter *meter, pid_t thread, ActorReport *heartbeat);
