#include "scheduler/state/node.h"

#include "base/clock.h"
#include "rpc/job/job.h"
#include "rpc/proto/message.h"
#include "scheduler/state/demand.h"

#include <string.h>

uint32_t node_index(const struct scheduler *scheduler, const char *name)
{
    uint32_t node = 0;
    while (node < scheduler->core.node_count && strcmp(scheduler->core.nodes[node].name, name) != 0)
        node++;
    return node;
}

bool node_is_listed(const struct scheduler *scheduler, uint32_t node)
{
    return node < scheduler->core.node_count &&
           (scheduler->core.nodes[node].state != NODE_LOST || scheduler->nodes[node].outage);
}

void node_time_heartbeat(struct node_state *node, struct link *link, int64_t period_ms)
{
    int64_t now = clock_milliseconds(), delay_ms = now - link->heartbeat_at - period_ms;
    if (link->heartbeat_at && delay_ms > node->heartbeat_delay_ms)
        node->heartbeat_delay_ms = delay_ms;
    link->heartbeat_at = now;
}

struct event node_adopt_hello(struct scheduler *scheduler, const NodeHello *given, struct text *labels)
{
    uint32_t index = node_index(scheduler, given->name);
    if (index == scheduler->core.node_count)
        scheduler->nodes = memory_grow(scheduler->nodes, index, sizeof *scheduler->nodes);

    struct node_state *node = &scheduler->nodes[index];
    if (node->hello && node->hello->instance != given->instance)
        node->acknowledged = node->heartbeat_delay_ms = 0;
    message_free(node->hello);
    message_free(node->outage);
    node->outage = NULL;
    NodeHello *hello = node->hello = message_copy(given);
    MESSAGE_CLEAR(hello, actors);
    MESSAGE_CLEAR(hello, finished);

    labels_join(hello->labels, hello->n_labels, labels);
    text_printf(labels, JOB_NODE_LABEL "=%s\n", hello->name);
    return (struct event){EVENT_NODE_JOINED,
                          .node = index,
                          .gpus = hello->gpus,
                          .text = hello->name,
                          .labels = text_string(labels),
                          .cpus = hello->cpus,
                          .memory = hello->memory};
}
