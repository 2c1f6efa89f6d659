/* Actor: the reliable stream that each actor keeps open. Its closing decides nothing, since only the actor's
 * node knows whether the process is gone, and why. */
#pragma once

#include "rpc/transport/stream.h"

void accept_actor(void *context, struct stream *stream, const void *detail);
