/* The client's end of a connection. Loop thread only. */
#pragma once

#include "rpc/transport/contact.h"
#include "rpc/transport/loop.h"
#include "rpc/transport/stream.h"

struct channel;

/* Connects at the first call. A server that is absent fails calls at once, and a frozen one within
 * half a minute. */
struct channel *channel_create(struct loop *loop, const struct contact *contact,
                               const ProtobufCServiceDescriptor *service);

/* Open calls go on. Accepts NULL. */
void channel_destroy(struct channel *channel);

/* `method` is its name in the service. */
struct stream *channel_call(struct channel *channel, const char *method, const struct stream_handler *handler,
                            void *context);
