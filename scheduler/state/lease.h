/* A client holds a lease for the actors and placement groups that end when it goes away. */
#pragma once

#include "scheduler/state/state.h"

struct lease {
    uint64_t id;
    size_t streams;   /* that it has open */
    int64_t deadline; /* by which it must have one */
};

/* Adds it if it is new, which gives it some time to connect. Borrowed until the next is added or removed. */
struct lease *lease_get(struct scheduler *scheduler, uint64_t id);
