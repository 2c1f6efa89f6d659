/* The client's end of a connection. */
#pragma once

#include "rpc/transport/contact.h"
#include "rpc/transport/loop.h"
#include "rpc/transport/stream.h"

struct channel;

/* Connects at the first call. A server that is absent fails calls at once, one that cannot be reached within
 * 5 s, and one that freezes within half a minute. */
struct channel *channel_create(struct loop *loop, const struct contact *contact,
                               const ProtobufCServiceDescriptor *service);

/* For the calls that are made from now on. */
void channel_set_token(struct channel *channel, const char *token);

/* Open calls go on. Accepts NULL. */
void channel_destroy(struct channel *channel);

/* It would then fail calls for a while without trying, so make a new one. */
bool channel_has_failed(const struct channel *channel);

/* `method` is its name in the service. */
struct stream *channel_call(struct channel *channel, const char *method, const struct stream_handler *handler,
                            void *context);
