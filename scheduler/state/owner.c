#include "scheduler/state/owner.h"

#include "base/memory.h"

struct owner *owner_get(struct scheduler *scheduler, uint64_t id)
{
    for (size_t i = 0; i < scheduler->owner_count; i++)
        if (scheduler->owners[i].id == id)
            return &scheduler->owners[i];

    struct owner *owner = APPEND(scheduler->owners, scheduler->owner_count);
    *owner = (struct owner){id, .deadline = scheduler->now + CORE_NODE_TIMEOUT_MS};
    return owner;
}
