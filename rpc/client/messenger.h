/* Messages between the processes of a Python program: its driver, its workers and its actors. Each listens,
 * and two that talk have a link, on which messages go both ways and keep their order. A link that ends says
 * so once, in the inbox, and never connects again. All this needs the loop's lock. */
#pragma once

#include "rpc/client/client.h"
#include "rpc/client/inbox.h"
#include "rpc/transport/server.h"

/* Zeroed but for the first two, it is ready. */
struct messenger {
    struct client *client;
    struct inbox *inbox;
    struct server *server;
    struct message_link **links; /* by id, ascending */
    size_t link_count;
    uint64_t last_id;
};

/* On any port of `host`, with the token and certificate in `contact`, which gets the address. */
enum status messenger_listen(struct messenger *messenger, const char *host, const char *key,
                             struct contact *contact, struct error *err);

/* Each returns the new link's id, at once. A link that a peer opens has one that has not been seen before. */
uint64_t messenger_connect(struct messenger *messenger, const struct contact *contact);
uint64_t messenger_connect_actor(struct messenger *messenger, uint32_t job);

/* Does nothing if the link has ended. */
void messenger_send(struct messenger *messenger, uint64_t id, const void *message, size_t size);

/* For every link, whether or not it has ended. Nothing more arrives from it. */
void messenger_disconnect(struct messenger *messenger, uint64_t id);

/* Leaves it with no server and no links. */
void messenger_close(struct messenger *messenger);
