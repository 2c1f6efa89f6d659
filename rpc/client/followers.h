/* Brings what jobs of one worker print to an inbox, and then their ends. All this needs the loop's lock. */
#pragma once

#include "rpc/client/client.h"
#include "rpc/client/inbox.h"

/* Zeroed but for the first two, it follows none. */
struct followers {
    struct client *client;
    struct inbox *inbox;
    struct follower *first;
};

/* Nothing is lost or repeated if the scheduler restarts. */
void followers_add(struct followers *followers, uint32_t job);
void followers_close(struct followers *followers);
