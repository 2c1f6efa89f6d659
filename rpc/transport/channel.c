#include "rpc/transport/channel.h"

#include "base/memory.h"
#include "rpc/transport/internal.h"

#include <assert.h>
#include <grpc/grpc_security.h>
#include <stdlib.h>

enum { KEEPALIVE_MS = 10000, KEEPALIVE_TIMEOUT_MS = 20000 };
enum { MOST_MESSAGE_BYTES = 32 << 20 }; /* Gloo's roster grows with the square of the workers */

struct channel {
    struct loop *loop;
    grpc_channel *grpc;
    const ProtobufCServiceDescriptor *service;
    char *authorization;
};

struct channel *channel_create(struct loop *loop, const struct contact *contact,
                               const ProtobufCServiceDescriptor *service)
{
    grpc_arg arguments[] = {
        integer_argument(GRPC_ARG_ENABLE_HTTP_PROXY, 0), /* http_proxy would capture even loopback */
        integer_argument(GRPC_ARG_ENABLE_RETRIES, 0),    /* which would keep a copy of every message */
        integer_argument(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, MOST_MESSAGE_BYTES),
        integer_argument(GRPC_ARG_KEEPALIVE_TIME_MS, KEEPALIVE_MS),
        integer_argument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, KEEPALIVE_TIMEOUT_MS),
        integer_argument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0),
        /* Its pings carry the keepalive's deadline, and come so often that a suspended process
         * would usually wake to find one overdue. */
        integer_argument(GRPC_ARG_HTTP2_BDP_PROBE, 0),
        integer_argument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, STREAM_CHUNK_BYTES),
    };
    grpc_channel_credentials *credentials = grpc_insecure_credentials_create();

    struct channel *channel = memory_new(1, sizeof *channel);
    channel->loop = loop;
    channel->service = service;
    channel->authorization = string_format(TOKEN_PREFIX "%s", contact->token);
    channel->grpc = grpc_channel_create(contact->address, credentials,
                                        &(grpc_channel_args){COUNT_OF(arguments), arguments});
    grpc_channel_credentials_release(credentials);
    return channel;
}

void channel_destroy(struct channel *channel)
{
    if (!channel)
        return;
    grpc_channel_destroy(channel->grpc);
    free(channel->authorization);
    free(channel);
}

struct stream *channel_call(struct channel *channel, const char *method, const struct stream_handler *handler,
                            void *context)
{
    const ProtobufCMethodDescriptor *descriptor =
        protobuf_c_service_descriptor_get_method_by_name(channel->service, method);
    assert(descriptor);

    char *name = string_format("/%s/%s", channel->service->name, method);
    grpc_slice path = grpc_slice_from_copied_string(name);
    grpc_call *call =
        grpc_channel_create_call(channel->grpc, NULL, GRPC_PROPAGATE_DEFAULTS, loop_queue(channel->loop),
                                 path, NULL, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
    grpc_slice_unref(path);
    free(name);

    struct stream *stream = stream_start_client(
        channel->loop, call, grpc_slice_from_copied_string(channel->authorization), descriptor->output);
    stream_handle(stream, handler, context);
    return stream;
}
