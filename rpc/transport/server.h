/* The listening end. A call without the token is refused before any route sees it. */
#pragma once

#include "rpc/transport/contact.h"
#include "rpc/transport/loop.h"
#include "rpc/transport/stream.h"

struct server;

struct route {
    const char *method; /* its name in the service; NULL ends a list */
    void (*accept)(void *context, struct stream *stream, const void *detail);
    const void *detail;
};

/* A loop has at most one. It listens by the time this returns. `key` goes with the contact's certificate, and
 * `routes` is borrowed. */
enum status server_create(struct loop *loop, const struct contact *contact, const char *key,
                          const ProtobufCServiceDescriptor *service, const struct route *routes,
                          void *context, struct server **out, struct error *err);

/* The one that was picked, if the address had port 0. */
int server_port(const struct server *server);

/* Cancels its calls, and turns the loop until each has been reported closed. Accepts NULL. */
void server_destroy(struct server *server);
