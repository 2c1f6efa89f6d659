/* What node agents are told. An order to a node that is not connected is dropped, and is given again when
 * the node is back. */
#pragma once

#include "scheduler/state/state.h"

void order_spawn(struct scheduler *scheduler, const struct core_worker *worker);
void order_stop(struct scheduler *scheduler, uint32_t node, uint32_t job, uint32_t worker, int64_t grace_ms);

/* Acknowledges its reports, unless what they led to is not stored yet, or its output must wait. */
void node_acknowledge(struct scheduler *scheduler, uint32_t node);

/* Disconnects a node that counts as lost, and notes that it is down. */
void node_drop(struct scheduler *scheduler, uint32_t node, const char *reason);
