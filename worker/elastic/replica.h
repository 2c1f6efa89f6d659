/* A replica is one worker's part of the training state in one generation: all that depends on its rank, or on
 * the number of workers. Training thread only. */
#pragma once

#include "rpc/proto/executor.pb-c.h"
#include "worker/collective/process_group.h"
#include "worker/zero/gathered_blocks.h"

struct replica {
    struct process_group group;
    struct partition partition;
    struct shard_store store;
    struct gradients *gradients;    /* NULL while it is not the only replica */
    struct gathered_blocks *blocks; /* likewise, and unless the parameters are cut */
    bool is_restored;               /* from a checkpoint or the start, and not from survivors */
    bool is_current;                /* its shards are whole, and of the step that the client is at */
};

/* A worker has several while it cannot tell which of them its peers have: a reshard may be cut short, and
 * nothing old is given up until all have the new. A zeroed one is empty. */
struct replicas {
    struct replica **items;
    size_t count;
    struct replica *active; /* the one that the client sees; NULL until the first has its parameters */
};

/* Adds one with no memory yet, which takes the group's collective. Frees those that are of no more
 * use, and the others' gradients, so it is only for a boundary. */
struct replica *replicas_add(struct replicas *replicas, const struct process_group *group,
                             const struct sharding *sharding, const uint32_t *nodes, struct device *device);

/* Gives that one its parameters and shards. All workers of its group call it together. If they would crowd a
 * GPU beside the older ones', those move to the host. Its gradients come at once only if there are none.
 * `old` may be NULL: see shard_store.h. */
enum status replicas_allocate(struct replicas *replicas, struct replica *replica, const struct replica *old,
                              struct error *err);

/* Unless it has them. */
enum status replica_allocate_gradients(struct replica *replica, struct error *err);

/* With STATE_IN_BLOCKS: makes its partition and its gradients anew, after a change to the sharding that moves
 * no block. */
enum status replica_reallocate(struct replica *replica, struct error *err);

/* The current one of that generation, or NULL. */
const struct replica *replicas_find(const struct replicas *replicas, uint64_t generation);

/* Adds the current ones to its `held`. */
void replicas_describe(const struct replicas *replicas, Endpoint *endpoint);

/* Training has gone on without this worker, so none is current. */
void replicas_invalidate(struct replicas *replicas);

void replicas_free_inactive(struct replicas *replicas);

/* Leaves it empty. */
void replicas_free(struct replicas *replicas);
