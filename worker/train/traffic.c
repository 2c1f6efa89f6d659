#include "worker/train/traffic.h"

#include "base/memory.h"

#include <stdlib.h>

void traffic_send(struct traffic *traffic, size_t to, void *buffer, size_t bytes)
{
    *APPEND(traffic->sends, traffic->send_count) = (struct parcel){(int)to, buffer, bytes};
}

void traffic_receive(struct traffic *traffic, size_t from, void *buffer, size_t bytes)
{
    *APPEND(traffic->receives, traffic->receive_count) = (struct parcel){(int)from, buffer, bytes};
}

static struct parcel next_with(const struct parcel *parcels, size_t count, size_t peer, size_t *at)
{
    while (*at < count)
        if (parcels[(*at)++].peer == (int)peer)
            return parcels[*at - 1];
    return (struct parcel){.peer = NOBODY};
}

/* All go through the distances in step, so a rank's nth send at a distance meets its peer's nth receive. */
enum status traffic_run(struct traffic *traffic, struct collective *group, struct error *err)
{
    size_t world = traffic->world_size;
    uint64_t ticket = 0;
    for (size_t distance = 1; distance < world; distance++) {
        for (size_t sent = 0, received = 0;;) {
            struct operation swap = {
                OPERATION_EXCHANGE,
                .send =
                    next_with(traffic->sends, traffic->send_count, (traffic->rank + distance) % world, &sent),
                .receive = next_with(traffic->receives, traffic->receive_count,
                                     (traffic->rank + world - distance) % world, &received),
            };
            if (swap.send.peer == NOBODY && swap.receive.peer == NOBODY)
                break;
            ticket = collective_start(group, &swap);
        }
    }

    free(traffic->sends);
    free(traffic->receives);
    *traffic = (struct traffic){.rank = traffic->rank, .world_size = world};
    return ticket ? collective_wait(group, ticket, err) : STATUS_OK;
}
