/* TCP connections to peers, and transfers on them that another thread can abort. Data moves only inside
 * mesh_wait. A connection is a plain stream, so two ranks must list the transfers between them in the same
 * order, with the same sizes. */
#pragma once

#include "worker/collective/collective.h"

/* What a connection is sure to hold while its peer does not read. The kernel takes a connection that stays
 * full for a dead one, so send more than this only to a peer that is known to be receiving. */
enum { MESH_EAGER_BYTES = 16 << 10 };

struct mesh;

/* On success the caller owns *out. */
enum status mesh_listen(const struct group_config *config, struct mesh **out, struct text *address,
                        struct error *err);

/* Links this rank with the peers for which `is_needed` holds, by rank. Each of them must need it too. */
enum status mesh_connect(struct mesh *mesh, struct address *addresses, const bool *is_needed,
                         struct error *err);

/* Later, with up to two more, which must ask for that too. Either may be NOBODY. */
enum status mesh_link(struct mesh *mesh, int one, int other, struct error *err);

/* Accepts NULL. */
void mesh_destroy(struct mesh *mesh);

/* Any thread. Later waits fail too. */
void mesh_abort(struct mesh *mesh);

/* Any thread, once it has connected. Fails if a connection has broken, though nothing was sent on it. */
enum status mesh_check(struct mesh *mesh, struct error *err);

/* Each adds a transfer, which borrows the buffer until it has been waited for. */
void mesh_send(struct mesh *mesh, int peer, const void *buffer, size_t bytes);
void mesh_receive(struct mesh *mesh, int peer, void *buffer, size_t bytes);

size_t mesh_pending(const struct mesh *mesh);

/* Waits for the oldest `count` transfers, while the later ones go on too. A failure closes the connections,
 * which passes it on to the peers. */
enum status mesh_wait(struct mesh *mesh, size_t count, struct error *err);
