#include "worker/collective/p2p_batch.h"

#include "base/memory.h"

#include <stdlib.h>

void p2p_batch_send(struct p2p_batch *p2p_batch, size_t to, void *buffer, size_t bytes)
{
    *APPEND(p2p_batch->sends, p2p_batch->send_count) = (struct p2p_op){(int)to, buffer, bytes};
}

void p2p_batch_receive(struct p2p_batch *p2p_batch, size_t from, void *buffer, size_t bytes)
{
    *APPEND(p2p_batch->receives, p2p_batch->receive_count) = (struct p2p_op){(int)from, buffer, bytes};
}

static struct p2p_op next_with(const struct p2p_op *p2p_ops, size_t count, size_t peer, size_t *at)
{
    while (*at < count)
        if (p2p_ops[(*at)++].peer == (int)peer)
            return p2p_ops[*at - 1];
    return (struct p2p_op){.peer = NOBODY};
}

/* All go through the distances in step, so a rank's nth send at a distance meets its peer's nth receive. */
enum status p2p_batch_run(struct p2p_batch *p2p_batch, struct collective *group, struct error *err)
{
    size_t world = p2p_batch->world_size;
    uint64_t ticket = 0;
    for (size_t distance = 1; distance < world; distance++) {
        for (size_t sent = 0, received = 0;;) {
            struct operation swap = {
                OPERATION_EXCHANGE,
                .send = next_with(p2p_batch->sends, p2p_batch->send_count,
                                  (p2p_batch->rank + distance) % world, &sent),
                .receive = next_with(p2p_batch->receives, p2p_batch->receive_count,
                                     (p2p_batch->rank + world - distance) % world, &received),
            };
            if (swap.send.peer == NOBODY && swap.receive.peer == NOBODY)
                break;
            ticket = collective_start(group, &swap);
        }
    }

    free(p2p_batch->sends);
    free(p2p_batch->receives);
    *p2p_batch = (struct p2p_batch){.rank = p2p_batch->rank, .world_size = world};
    return ticket ? collective_wait(group, ticket, err) : STATUS_OK;
}
