/* A TCP connection between every two ranks of a group, which only those ranks can make.
 *
 * A rank's address holds its port and a secret, and reaches the others through the scheduler, under TLS. The
 * higher rank of a pair connects, and each side proves that it knows both secrets. Any other connection is
 * closed, and takes nobody's place. */
#pragma once

#include "worker/collective/collective.h"

struct handshake;

/* Appends this rank's address. On success the caller owns *out. */
enum status handshake_listen(const struct group_config *config, struct handshake **out, struct text *address,
                             struct error *err);

/* Call it once. On success the caller owns `sockets[peer]` for every other rank, and nothing listens any
 * more. */
enum status handshake_connect(struct handshake *handshake, struct address *addresses, int *sockets,
                              struct error *err);

/* Any thread. Later calls fail too. */
void handshake_abort(struct handshake *handshake);

/* Accepts NULL. */
void handshake_destroy(struct handshake *handshake);
