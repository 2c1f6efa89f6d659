/* A stream of frames to an actor, wherever it is now. All this needs the loop's lock. */
#pragma once

#include "rpc/client/client.h"
#include "rpc/transport/frames.h"

/* After the first two, the actor may answer later frames. */
enum actor_failure { ACTOR_DIED, ACTOR_UNREACHABLE, ACTOR_IS_DEAD, ACTOR_NOT_FOUND };

struct actor_link;

/* Neither may close the link. */
struct actor_link_handler {
    void (*reply)(struct actor_link *link, struct text data, bool has_failed); /* takes `data` */
    void (*failed)(struct actor_link *link, size_t oldest_calls, enum actor_failure failure, const char *why);
};

/* Lives in its user's memory. Zeroed but for the first three, it is ready, and connects when it is first
 * used. */
struct actor_link {
    struct client *client;
    uint32_t job;
    const struct actor_link_handler *handler;
    size_t pending; /* its user keeps this count of the calls that await a reply */

    uint32_t life;
    struct framer framer;
    struct stream *lookup; /* a call of Locate */
    struct timer timer;
    bool is_waiting; /* for the timer */
    int64_t unreachable_since;
    size_t lost_calls; /* the pending calls that were sent on a stream that broke */
    char *stream_error;
};

void actor_link_send(struct actor_link *link, Frame frame);
void actor_link_close(struct actor_link *link);

/* As "is dead". */
const char *actor_failure_name(enum actor_failure failure);
