#include "scheduler/state/lease.h"

#include "base/memory.h"

struct lease *lease_get(struct scheduler *scheduler, uint64_t id)
{
    for (size_t i = 0; i < scheduler->lease_count; i++)
        if (scheduler->leases[i].id == id)
            return &scheduler->leases[i];

    struct lease *lease = APPEND(scheduler->leases, scheduler->lease_count);
    *lease = (struct lease){id, .deadline = scheduler->now + CORE_NODE_TIMEOUT_MS};
    return lease;
}
