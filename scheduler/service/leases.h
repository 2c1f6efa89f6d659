/* Lease: the reliable stream that a client keeps open while it has actors or placement groups. */
#pragma once

#include "rpc/transport/stream.h"
#include "scheduler/state/state.h"

void accept_lease(void *context, struct stream *stream, const void *detail);

/* Cancels the actors and groups of clients that have been away for too long. */
void leases_tick(struct scheduler *scheduler);
