/* Gloo's TCP transport behind a C interface: a connection to every peer, and transfers that another
 * thread can abort. The process must survive SIGPIPE. */
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "worker/collective/collective.h"

struct mesh;

/* On success the caller owns *out. */
enum status mesh_listen(const struct group_config *config, struct mesh **out, struct text *address,
                        struct error *err);
enum status mesh_connect(struct mesh *mesh, struct address *addresses, struct error *err);

/* Accepts NULL. */
void mesh_destroy(struct mesh *mesh);

/* Any thread. Later calls fail too. */
void mesh_abort(struct mesh *mesh);

/* Any thread, once it has connected. Fails if a connection has broken, though nothing was sent on it. */
enum status mesh_check(struct mesh *mesh, struct error *err);

/* Each starts a transfer, and leaves its failure to mesh_wait. Those with one peer and tag match in
 * order. Gloo terminates the process if their sizes differ. */
void mesh_send(struct mesh *mesh, int peer, uint64_t tag, const void *buffer, size_t bytes);
void mesh_receive(struct mesh *mesh, int peer, uint64_t tag, void *buffer, size_t bytes);

size_t mesh_pending(const struct mesh *mesh);

/* Waits for the oldest `count` transfers. A failure cancels all of them and closes the connections, which
 * passes it on to the peers. */
enum status mesh_wait(struct mesh *mesh, size_t count, struct error *err);

/* Cancels all transfers: their buffers are not touched again. */
void mesh_cancel_all(struct mesh *mesh);

#ifdef __cplusplus
}
#endif
