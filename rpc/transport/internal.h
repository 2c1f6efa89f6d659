/* What the transport's files share. Nothing outside this folder sees gRPC. */
#pragma once

#include "base/version.h"
#include "rpc/transport/channel.h"

#include <grpc/grpc.h>

#define TOKEN_HEADER "authorization"
#define TOKEN_PREFIX "Bearer "

/* Both ends of a call send it, and neither talks to another release. */
#define RELEASE_HEADER "troupe-release"
#define RELEASE TROUPE_VERSION "+" PROTOCOL_DIGEST

enum { KEEPALIVE_MS = 10000, KEEPALIVE_TIMEOUT_MS = 20000 };
enum { MAX_MESSAGE_BYTES = 32 << 20 }; /* a group's list of addresses grows with its workers */

/* The tag of every operation on the queue. */
struct completion {
    void (*done)(struct completion *completion, bool ok);
};

/* Operations may start only while this is not NULL: the loop is being destroyed otherwise. */
grpc_completion_queue *loop_queue(struct loop *loop);

/* The head of the list of live streams. */
struct stream **loop_streams(struct loop *loop);

/* Each takes `call`. The client's also takes `authorization`, and a reference to the channel. */
struct stream *stream_start_client(struct loop *loop, struct channel *channel, grpc_call *call,
                                   grpc_slice authorization, const ProtobufCMessageDescriptor *incoming);
struct stream *stream_start_server(struct loop *loop, grpc_call *call,
                                   const ProtobufCMessageDescriptor *incoming, struct principal principal);

/* NULL if the headers name our release. Otherwise the caller frees it. `peer` is as "the scheduler". */
char *headers_check_release(const grpc_metadata_array *headers, const char *peer, const char *self);

bool streams_include_server(const struct stream *first);

/* Ends the server's calls of that owner, but not those made for a job. */
void streams_revoke(struct stream *first, uint32_t owner, const char *why);

/* For loop_destroy. */
void streams_cancel_all(struct stream *first);

static inline grpc_arg integer_argument(const char *key, int value)
{
    return (grpc_arg){.type = GRPC_ARG_INTEGER, .key = (char *)key, .value.integer = value};
}
