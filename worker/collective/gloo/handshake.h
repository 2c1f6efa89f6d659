/* TCP connections between the ranks of a group, which only those ranks can make.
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

/* Call it once. It waits a limited time for the peers that are needed, by rank. If any rank of the group has
 * had handshake_link fail, all are needed, so that the scheduler learns who cannot reach whom. */
enum status handshake_connect(struct handshake *handshake, struct address *addresses, const bool *is_needed,
                              struct error *err);

/* For further peers, of which some may be NOBODY. They may be busy, so it waits until they ask too. */
enum status handshake_link(struct handshake *handshake, const int *peers, size_t count, struct error *err);

/* The socket of a peer that has been linked, once; otherwise -1. The caller owns it. */
int handshake_take(struct handshake *handshake, int peer);

/* Any thread. Later calls fail too. */
void handshake_abort(struct handshake *handshake);

/* Accepts NULL. */
void handshake_destroy(struct handshake *handshake);
