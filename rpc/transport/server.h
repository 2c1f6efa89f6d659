/* The listening end. A call without the token is refused before any route sees it. Loop thread only. */
#pragma once

#include "rpc/transport/contact.h"
#include "rpc/transport/loop.h"
#include "rpc/transport/stream.h"

struct server;

struct route {
    const char *method; /* its name in the service; NULL ends a list */
    void (*accept)(void *context, struct stream *stream);
};

/* A loop has at most one. It listens by the time this returns. `routes` is borrowed. */
enum status server_create(struct loop *loop, const struct contact *contact,
                          const ProtobufCServiceDescriptor *service, const struct route *routes,
                          void *context, struct server **out, struct error *err);

/* Cancels its calls, and turns the loop until each has been reported closed. Accepts NULL. */
void server_destroy(struct server *server);
