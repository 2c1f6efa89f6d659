/* The listening end. A call without a token that opens its route is refused before the route sees it. */
#pragma once

#include "rpc/transport/contact.h"
#include "rpc/transport/loop.h"
#include "rpc/transport/stream.h"

struct server;

struct route {
    const char *method; /* its name in the service; NULL ends a list */
    void (*accept)(void *context, struct stream *stream, const void *detail);
    const void *detail;
    unsigned roles; /* that may call it, beside a principal that is not restricted */
};

/* A loop has at most one. It listens by the time this returns. `key` goes with the contact's certificate, and
 * `routes` is borrowed. */
enum status server_create(struct loop *loop, const struct contact *contact, const char *key,
                          const ProtobufCServiceDescriptor *service, const struct route *routes,
                          void *context, struct server **out, struct error *err);

/* The same on a port that it picks. `contact` gets the address. */
enum status server_create_on_any_port(struct loop *loop, const char *host, struct contact *contact,
                                      const char *key, const ProtobufCServiceDescriptor *service,
                                      const struct route *routes, void *context, struct server **out,
                                      struct error *err);

/* Besides its own token, a server may take others. `identify` gets the server's context. */
struct token_checker {
    bool (*identify)(void *context, const char *token, struct principal *out);
    const char *(*explain_refusal)(struct principal principal); /* why a route is not open to it */
};
void server_check_tokens(struct server *server, const struct token_checker *checker);

/* Ends the calls that were opened with that owner's token, which must no longer be identified. */
void server_revoke(struct loop *loop, uint32_t owner);

/* A call from another release is refused. `report` then gets the server's context, the caller's address and
 * why. */
typedef void mismatch_handler(void *context, const char *peer, const char *why);
void server_report_mismatches(struct server *server, mismatch_handler *report);

/* Takes as long for a near miss as for a wild guess. */
bool tokens_are_equal(const char *offered, const char *secret);

/* The one that was picked, if the address had port 0. Not for a private one. */
int server_port(const struct server *server);

/* A call counts until its answer has left. */
bool server_has_calls(const struct server *server);

/* Cancels its calls, and turns the loop until each has been reported closed. Accepts NULL. */
void server_destroy(struct server *server);

/* Cancels its calls, and takes no more. Accepts NULL. Of two servers on one loop, close both before
 * destroying either. */
void server_close(struct server *server);
