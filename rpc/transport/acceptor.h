/* Accepts a server's TCP connections in gRPC's place. gRPC takes as many as come, and stops listening for
 * good when the process runs out of descriptors. Here a connection reaches gRPC only once it has sent
 * something, the oldest silent ones make way for new ones, and some descriptors are always left for files. */
#pragma once

#include "rpc/transport/loop.h"

struct acceptor;

/* `admit` takes the descriptor. On success the caller owns *out. */
enum status acceptor_open(struct loop *loop, const char *host, int port,
                          void (*admit)(void *context, int listener, int fd), void *context,
                          struct acceptor **out, struct error *err);

int acceptor_port(const struct acceptor *acceptor);

/* Accepts NULL. */
void acceptor_close(struct acceptor *acceptor);
