/* A client that owns actors or placement groups, which end when it goes away. */
#pragma once

#include "scheduler/state/state.h"

struct owner {
    uint64_t id;
    size_t streams;   /* that it has open */
    int64_t deadline; /* by which it must have one */
};

/* Adds it if it is new, which gives it some time to connect. Borrowed until the next is added or removed. */
struct owner *owner_get(struct scheduler *scheduler, uint64_t id);
