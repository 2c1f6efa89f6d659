/* Own: the reliable stream that a client keeps open while it owns actors or placement groups. */
#pragma once

#include "rpc/transport/stream.h"
#include "scheduler/state/state.h"

void accept_owner(void *context, struct stream *stream, const void *detail);

/* Cancels what belongs to owners that have been away for too long. */
void owners_tick(struct scheduler *scheduler);
