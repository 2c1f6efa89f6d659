/* The call with which a node hands in one worker's part of a checkpoint that was taken while the scheduler
 * was away. See rpc/client/outbox.h. */
#pragma once

#include "rpc/transport/stream.h"

void accept_returned_checkpoint(void *context, struct stream *stream, const void *detail);
