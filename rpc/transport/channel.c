#include "rpc/transport/channel.h"

#include "base/memory.h"
#include "rpc/transport/internal.h"

#include <assert.h>
#include <grpc/grpc_security.h>
#include <limits.h>
#include <stdlib.h>

enum { CONNECT_MS = 5000 };

struct channel {
    struct loop *loop;
    grpc_channel *grpc;
    const ProtobufCServiceDescriptor *service;
    char *authorization;
    size_t references; /* its owner's, and one for each call: gRPC fails those that have yet to connect */
};

struct channel *channel_create(struct loop *loop, const struct contact *contact,
                               const ProtobufCServiceDescriptor *service)
{
    grpc_arg arguments[] = {
        integer_argument(GRPC_ARG_ENABLE_HTTP_PROXY, 0), /* http_proxy would capture even loopback */
        integer_argument(GRPC_ARG_ENABLE_RETRIES, 0),    /* which would keep a copy of every message */
        integer_argument(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, MAX_MESSAGE_BYTES),
        integer_argument(GRPC_ARG_KEEPALIVE_TIME_MS,
                         contact_is_of_own_cluster(contact) ? INT_MAX : KEEPALIVE_MS),
        integer_argument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, KEEPALIVE_TIMEOUT_MS),
        integer_argument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0),
        /* Its pings carry the keepalive's deadline, and come so often that a suspended process
         * would usually wake to find one overdue. */
        integer_argument(GRPC_ARG_HTTP2_BDP_PROBE, 0),
        integer_argument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, STREAM_CHUNK_BYTES),
        integer_argument(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1), /* or it inherits an old channel's backoff */
        integer_argument(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, CONNECT_MS),
        integer_argument(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1),
        integer_argument(GRPC_ARG_MINIMAL_STACK, 1),
        {.type = GRPC_ARG_STRING, .key = GRPC_SSL_TARGET_NAME_OVERRIDE_ARG, .value.string = CERTIFICATE_NAME},
    };
    grpc_channel_credentials *credentials =
        contact_is_private(contact) ? grpc_insecure_credentials_create()
                                    : grpc_ssl_credentials_create(contact->certificate, NULL, NULL, NULL);

    struct channel *channel = memory_new(1, sizeof *channel);
    channel->references = 1;
    channel->loop = loop;
    channel->service = service;
    channel_set_token(channel, contact->token);
    channel->grpc = grpc_channel_create(contact->address, credentials,
                                        &(grpc_channel_args){COUNT_OF(arguments), arguments});
    grpc_channel_credentials_release(credentials);
    return channel;
}

void channel_set_token(struct channel *channel, const char *token)
{
    free(channel->authorization);
    channel->authorization = string_format(TOKEN_PREFIX "%s", token);
}

void channel_destroy(struct channel *channel)
{
    if (!channel || --channel->references > 0)
        return;
    grpc_channel_destroy(channel->grpc);
    free(channel->authorization);
    free(channel);
}

bool channel_has_failed(const struct channel *channel)
{
    return grpc_channel_check_connectivity_state(channel->grpc, 0) == GRPC_CHANNEL_TRANSIENT_FAILURE;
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

    channel->references++;
    struct stream *stream =
        stream_start_client(channel->loop, channel, call,
                            grpc_slice_from_copied_string(channel->authorization), descriptor->output);
    stream_handle(stream, handler, context);
    return stream;
}
