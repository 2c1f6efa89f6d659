/* Node: the reliable stream that each node agent keeps open. */
#pragma once

#include "rpc/transport/stream.h"
#include "scheduler/state/state.h"

void accept_node(void *context, struct stream *stream, const void *detail);

/* Stores the node's new state, and has the core act on it. */
enum status node_drain(struct scheduler *scheduler, uint32_t node, enum drain drain, struct error *err);
