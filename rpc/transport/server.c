#include "rpc/transport/server.h"

#include "base/memory.h"
#include "rpc/transport/acceptor.h"
#include "rpc/transport/external_port.h"
#include "rpc/transport/internal.h"

#include <grpc/grpc_security.h>
#include <grpc/support/alloc.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

/* A connection that has spoken is closed if it has not finished its handshake, or has had no call, by then.
 */
enum { HANDSHAKE_TIMEOUT_MS = 10000, IDLE_TIMEOUT_MS = 60000 };

struct server {
    struct loop *loop;
    grpc_server *grpc;
    struct acceptor *acceptor; /* NULL on a private socket */
    struct external_port *external_port;
    const ProtobufCServiceDescriptor *service;
    const struct route *routes;
    void *context;
    char *token;
    const struct token_checker *checker; /* may be NULL */
    mismatch_handler *report_mismatch;   /* so may this */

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

static void refuse_other_release(struct server *server, const char *why)
{
    char *peer = grpc_call_get_peer(server->call);
    if (server->report_mismatch)
        server->report_mismatch(server->context, peer, why);
    gpr_free(peer);
    refuse(server->call, GRPC_STATUS_UNKNOWN, why);
}

static void dispatch(struct server *server)
{
    const struct route *route = find_route(server);
    char *token = offered_token(server);
    struct principal principal = {0};
    bool is_known = tokens_are_equal(token, server->token) ||
                    (server->checker && server->checker->identify(server->context, token, &principal));
    free(token);

    char *mismatch = headers_check_release(&server->headers, "the caller", "the server");
    if (!is_known) {
        refuse(server->call, GRPC_STATUS_UNAUTHENTICATED, TOKEN_UNKNOWN);
    } else if (mismatch) {
        refuse_other_release(server, mismatch);
    } else if (principal.roles && route && !(route->roles & principal.roles)) {
        refuse(server->call, GRPC_STATUS_UNAUTHENTICATED, server->checker->explain_refusal(principal));
    } else if (!route || server->is_closing) {
        refuse(server->call, route ? GRPC_STATUS_UNAVAILABLE : GRPC_STATUS_UNIMPLEMENTED, "not served here");
    } else {
        const ProtobufCMethodDescriptor *method =
            protobuf_c_service_descriptor_get_method_by_name(server->service, route->method);
        route->accept(server->context,
                      stream_start_server(server->loop, server->call, method->input, principal),
                      route->detail);
    }
    free(mismatch);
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

static void admit(void *context, int listener, int fd)
{
    external_port_admit(((struct server *)context)->external_port, listener, fd);
}

static grpc_server *create_grpc_server(struct server *server, const struct contact *contact)
{
    bool is_private = contact_is_private(contact) || contact_is_of_own_cluster(contact);
    grpc_arg arguments[] = {
        integer_argument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0),
        integer_argument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1),
        integer_argument(GRPC_ARG_HTTP2_BDP_PROBE, 0), /* see channel.c */
        integer_argument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, STREAM_CHUNK_BYTES),
        integer_argument(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, MAX_MESSAGE_BYTES),
        integer_argument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0),
        integer_argument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, KEEPALIVE_TIMEOUT_MS),
        /* A private socket closes when its peer dies, and one that is only suspended may stay so. */
        integer_argument(GRPC_ARG_KEEPALIVE_TIME_MS, is_private ? INT_MAX : KEEPALIVE_MS),
        integer_argument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, is_private ? INT_MAX : HANDSHAKE_TIMEOUT_MS),
        integer_argument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, is_private ? INT_MAX : IDLE_TIMEOUT_MS),
        external_port_argument(&server->external_port),
    };
    grpc_server *grpc = grpc_server_create(&(grpc_channel_args){COUNT_OF(arguments), arguments}, NULL);
    grpc_server_register_completion_queue(grpc, loop_queue(server->loop), NULL);
    return grpc;
}

static bool listen_privately(struct server *server, const struct contact *contact)
{
    grpc_server_credentials *credentials = grpc_insecure_server_credentials_create();
    int port = grpc_server_add_http2_port(server->grpc, contact->address, credentials);
    grpc_server_credentials_release(credentials);
    return port != 0;
}

static bool listen_with_tls(struct server *server, const struct contact *contact, const char *key)
{
    struct error ignored;
    char *host = NULL;
    int port;
    bool listens =
        address_split(contact->address, &host, &port, &ignored) == STATUS_OK &&
        acceptor_open(server->loop, host, port, admit, server, &server->acceptor, &ignored) == STATUS_OK;
    free(host);
    if (!listens)
        return false;

    grpc_ssl_pem_key_cert_pair identity = {key, contact->certificate};
    grpc_server_credentials *credentials = grpc_ssl_server_credentials_create(NULL, &identity, 1, 0, NULL);
    grpc_server_add_http2_port(server->grpc, EXTERNAL_PORT, credentials);
    grpc_server_credentials_release(credentials);
    return server->external_port != NULL;
}

enum status server_create(struct loop *loop, const struct contact *contact, const char *key,
                          const ProtobufCServiceDescriptor *service, const struct route *routes,
                          void *context, struct server **out, struct error *err)
{
    struct server *server = memory_new(1, sizeof *server);
    *server = (struct server){
        .loop = loop,
        .service = service,
        .routes = routes,
        .context = context,
        .arrival = {arrived},
        .shutdown = {went_down},
    };
    bool is_private = contact_is_private(contact);
    server->grpc = create_grpc_server(server, contact);
    if (!(is_private ? listen_privately(server, contact) : listen_with_tls(server, contact, key))) {
        acceptor_close(server->acceptor);
        grpc_server_destroy(server->grpc);
        free(server);
        return error_set(err, STATUS_FAILED,
                         "cannot listen on %s: the port is taken, or the address is not this machine's",
                         contact->address);
    }

    server->token = string_copy(contact->token);
    grpc_server_start(server->grpc);
    await_call(server);
    *out = server;
    return STATUS_OK;
}

enum status server_create_on_any_port(struct loop *loop, const char *host, struct contact *contact,
                                      const char *key, const ProtobufCServiceDescriptor *service,
                                      const struct route *routes, void *context, struct server **out,
                                      struct error *err)
{
    contact_set_address(contact, host, 0);
    enum status status = server_create(loop, contact, key, service, routes, context, out, err);
    if (status == STATUS_OK)
        contact_set_address(contact, host, server_port(*out));
    return status;
}

void server_check_tokens(struct server *server, const struct token_checker *checker)
{
    server->checker = checker;
}

void server_revoke(struct loop *loop, uint32_t owner)
{
    streams_revoke(*loop_streams(loop), owner, "the token has been revoked");
}

void server_report_mismatches(struct server *server, mismatch_handler *report)
{
    server->report_mismatch = report;
}

int server_port(const struct server *server)
{
    return acceptor_port(server->acceptor);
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

void server_close(struct server *server)
{
    if (!server || server->is_closing)
        return;

    server->is_closing = true;
    acceptor_close(server->acceptor);
    grpc_server_shutdown_and_notify(server->grpc, loop_queue(server->loop), &server->shutdown);
    grpc_server_cancel_all_calls(server->grpc);
}

void server_destroy(struct server *server)
{
    if (!server)
        return;

    server_close(server);
    loop_await(server->loop, is_quiet, server, LOOP_FOR_EVER);

    grpc_server_destroy(server->grpc);
    free(server->token);
    free(server);
}
