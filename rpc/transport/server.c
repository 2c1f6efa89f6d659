#include "rpc/transport/server.h"

#include "base/memory.h"
#include "rpc/transport/internal.h"

#include <grpc/grpc_security.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

struct server {
    struct loop *loop;
    grpc_server *grpc;
    int port;
    const ProtobufCServiceDescriptor *service;
    const struct route *routes;
    void *context;
    char *token;
    scope_finder *find_scope; /* may be NULL */

    struct completion arrival, shutdown;
    bool is_awaiting, is_closing, is_down;
    grpc_call *call;
    grpc_call_details details;
    grpc_metadata_array headers;
};

bool tokens_are_equal(const char *offered, const char *secret)
{
    size_t length = strlen(secret);
    if (strlen(offered) != length)
        return false;

    volatile unsigned difference = 0;
    for (size_t i = 0; i < length; i++)
        difference |= (unsigned char)offered[i] ^ (unsigned char)secret[i];
    return difference == 0;
}

/* Empty if the call has none. The caller frees it. */
static char *offered_token(const struct server *server)
{
    const size_t prefix = strlen(TOKEN_PREFIX);
    for (size_t i = 0; i < server->headers.count; i++) {
        const grpc_metadata *header = &server->headers.metadata[i];
        const char *value = (const char *)GRPC_SLICE_START_PTR(header->value);
        size_t length = GRPC_SLICE_LENGTH(header->value);
        if (grpc_slice_str_cmp(header->key, TOKEN_HEADER) == 0 && length >= prefix &&
            memcmp(value, TOKEN_PREFIX, prefix) == 0)
            return string_format("%.*s", (int)(length - prefix), value + prefix);
    }
    return string_copy("");
}

static const struct route *find_route(const struct server *server)
{
    for (const struct route *route = server->routes; route->method; route++) {
        char *path = string_format("/%s/%s", server->service->name, route->method);
        bool matches = grpc_slice_str_cmp(server->details.method, path) == 0;
        free(path);
        if (matches)
            return route;
    }
    return NULL;
}

static void refuse(grpc_call *call, grpc_status_code code, const char *why)
{
    grpc_call_cancel_with_status(call, code, why, NULL);
    grpc_call_unref(call);
}

static void dispatch(struct server *server)
{
    const struct route *route = find_route(server);
    char *token = offered_token(server);
    bool opens_all = tokens_are_equal(token, server->token);
    uint32_t scope = !opens_all && server->find_scope ? server->find_scope(server->context, token) : 0;
    free(token);

    if (!opens_all && !scope) {
        refuse(server->call, GRPC_STATUS_UNAUTHENTICATED, "the token is missing or wrong");
    } else if (scope && route && !route->is_scoped) {
        refuse(server->call, GRPC_STATUS_UNAUTHENTICATED, STREAM_OUT_OF_SCOPE);
    } else if (!route || server->is_closing) {
        refuse(server->call, route ? GRPC_STATUS_UNAVAILABLE : GRPC_STATUS_UNIMPLEMENTED, "not served here");
    } else {
        const ProtobufCMethodDescriptor *method =
            protobuf_c_service_descriptor_get_method_by_name(server->service, route->method);
        route->accept(server->context, stream_start_server(server->loop, server->call, method->input, scope),
                      route->detail);
    }
}

static void await_call(struct server *server)
{
    grpc_completion_queue *queue = loop_queue(server->loop);
    grpc_call_details_init(&server->details);
    grpc_metadata_array_init(&server->headers);
    server->is_awaiting =
        grpc_server_request_call(server->grpc, &server->call, &server->details, &server->headers, queue,
                                 queue, &server->arrival) == GRPC_CALL_OK;
}

static void arrived(struct completion *completion, bool ok)
{
    struct server *server = CONTAINER_OF(completion, struct server, arrival);
    server->is_awaiting = false;
    if (ok)
        dispatch(server);

    grpc_call_details_destroy(&server->details);
    grpc_metadata_array_destroy(&server->headers);
    if (!server->is_closing)
        await_call(server);
}

static void went_down(struct completion *completion, bool ok)
{
    (void)ok;
    CONTAINER_OF(completion, struct server, shutdown)->is_down = true;
}

enum status server_create(struct loop *loop, const struct contact *contact, const char *key,
                          const ProtobufCServiceDescriptor *service, const struct route *routes,
                          void *context, struct server **out, struct error *err)
{
    grpc_arg arguments[] = {
        integer_argument(GRPC_ARG_ALLOW_REUSEPORT, 0), /* or two servers silently share an address */
        integer_argument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0),
        integer_argument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1),
        integer_argument(GRPC_ARG_HTTP2_BDP_PROBE, 0), /* see channel.c */
        integer_argument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, STREAM_CHUNK_BYTES),
        integer_argument(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, MAX_MESSAGE_BYTES),
        integer_argument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0),
        integer_argument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, KEEPALIVE_TIMEOUT_MS),
        /* A private socket closes when its peer dies, and one that is only suspended may stay so. */
        integer_argument(GRPC_ARG_KEEPALIVE_TIME_MS, contact_is_private(contact) ? INT_MAX : KEEPALIVE_MS),
    };
    grpc_server *grpc = grpc_server_create(&(grpc_channel_args){COUNT_OF(arguments), arguments}, NULL);
    grpc_server_register_completion_queue(grpc, loop_queue(loop), NULL);

    grpc_ssl_pem_key_cert_pair identity = {key, contact->certificate};
    grpc_server_credentials *credentials =
        contact_is_private(contact) ? grpc_insecure_server_credentials_create()
                                    : grpc_ssl_server_credentials_create(NULL, &identity, 1, 0, NULL);
    int port = grpc_server_add_http2_port(grpc, contact->address, credentials);
    grpc_server_credentials_release(credentials);
    if (port == 0) {
        grpc_server_destroy(grpc);
        return error_set(err, STATUS_FAILED,
                         "cannot listen on %s: the port is taken, or the address is not this machine's",
                         contact->address);
    }

    struct server *server = memory_new(1, sizeof *server);
    *server = (struct server){
        .loop = loop,
        .grpc = grpc,
        .port = port,
        .service = service,
        .routes = routes,
        .context = context,
        .token = string_copy(contact->token),
        .arrival = {arrived},
        .shutdown = {went_down},
    };
    grpc_server_start(grpc);
    await_call(server);
    *out = server;
    return STATUS_OK;
}

void server_take_scoped_tokens(struct server *server, scope_finder *find)
{
    server->find_scope = find;
}

int server_port(const struct server *server)
{
    return server->port;
}

bool server_has_calls(const struct server *server)
{
    return streams_include_server(*loop_streams(server->loop));
}

static bool is_quiet(void *context)
{
    const struct server *server = context;
    return server->is_down && !server->is_awaiting && !server_has_calls(server);
}

void server_destroy(struct server *server)
{
    if (!server)
        return;

    server->is_closing = true;
    grpc_server_shutdown_and_notify(server->grpc, loop_queue(server->loop), &server->shutdown);
    grpc_server_cancel_all_calls(server->grpc);
    loop_await(server->loop, is_quiet, server, LOOP_FOR_EVER);

    grpc_server_destroy(server->grpc);
    free(server->token);
    free(server);
}
