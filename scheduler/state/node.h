/* What the scheduler knows of a node, beyond what the core needs. */
#pragma once

#include "rpc/proto/store.pb-c.h"
#include "scheduler/state/link.h"
#include "scheduler/state/state.h"

struct node_state {
    NodeHello *hello;           /* without its lists of actors */
    struct link *link;          /* NULL while it is not connected */
    uint64_t acknowledged;      /* the number of its latest report */
    int64_t heartbeat_delay_ms; /* the most that one of its own or its workers' has been late */
    StoredOutage *outage;       /* NULL unless it is down, and has not been removed */
};

/* Its index, or the count of nodes if none has that name. */
uint32_t node_index(const struct scheduler *scheduler, const char *name);

/* Whether it is up, or is down and has not been removed. */
bool node_is_listed(const struct scheduler *scheduler, uint32_t node);

/* Takes note of a heartbeat from that node, or from a worker on it, which sends one every `period_ms`. */
void node_time_heartbeat(struct node_state *node, struct link *link, int64_t period_ms);

/* Keeps a copy of the hello, and returns the event with which the node joins. The event borrows `labels`,
 * which the caller frees. */
struct event node_adopt_hello(struct scheduler *scheduler, const NodeHello *given, struct text *labels);
