#include "worker/collective/p2p_batch.h"

#include "base/memory.h"

#include <stdlib.h>

void p2p_batch_send(struct p2p_batch *batch, size_t to, void *buffer, size_t bytes)
{
    *APPEND(batch->sends, batch->send_count) = (struct p2p_op){(int)to, buffer, bytes};
}

void p2p_batch_receive(struct p2p_batch *batch, size_t from, void *buffer, size_t bytes)
{
    *APPEND(batch->receives, batch->receive_count) = (struct p2p_op){(int)from, buffer, bytes};
}

static struct p2p_op next_for_peer(const struct p2p_op *ops, size_t count, size_t peer, size_t *at)
{
    while (*at < count)
        if (ops[(*at)++].peer == (int)peer)
            return ops[*at - 1];
    return (struct p2p_op){.peer = NOBODY};
}

/* All ranks take the distances in the same order, so a rank's nth send at a distance meets its peer's nth
 * receive. */
uint64_t p2p_batch_start(struct p2p_batch *batch, struct collective *group)
{
    size_t world = batch->world_size, count = 0;
    struct operation *exchanges = NULL;
    for (size_t distance = 1; distance < world; distance++) {
        for (size_t sent = 0, received = 0;;) {
            struct operation exchange = {
                OPERATION_EXCHANGE,
                .send =
                    next_for_peer(batch->sends, batch->send_count, (batch->rank + distance) % world, &sent),
                .receive = next_for_peer(batch->receives, batch->receive_count,
                                         (batch->rank + world - distance) % world, &received),
            };
            if (exchange.send.peer == NOBODY && exchange.receive.peer == NOBODY)
                break;
            *APPEND(exchanges, count) = exchange;
        }
    }

    uint64_t ticket = count > 0 ? collective_start(group, exchanges, count) : 0;
    free(exchanges);
    p2p_batch_clear(batch);
    return ticket;
}

enum status p2p_batch_run(struct p2p_batch *batch, struct collective *group, struct error *err)
{
    uint64_t ticket = p2p_batch_start(batch, group);
    return ticket > 0 ? collective_wait(group, ticket, err) : STATUS_OK;
}

void p2p_batch_clear(struct p2p_batch *batch)
{
    free(batch->sends);
    free(batch->receives);
    *batch = (struct p2p_batch){.rank = batch->rank, .world_size = batch->world_size};
}
