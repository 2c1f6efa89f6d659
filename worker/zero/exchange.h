/* What passes between the holders of shards in a step: summed gradients before the update, and weights after
 * it. Each of these only moves data, so it can be done again. Training thread only. */
#pragma once

#include "worker/collective/process_group.h"
#include "worker/zero/shard_store.h"

/* Gives every holder of a shard the one sum of its gradient. Two sums in different orders would drift apart.
 */
enum status gradients_send_to_holders(const struct gradients *gradients, const struct shard_store *store,
                                      const struct process_group *group, struct error *err);

/* If the weights of this worker's own shard lie apart from its parameters, copies them there. */
void parameters_take_own_weights(const struct shard_store *store);

/* After that, makes every worker's parameters the weights of the shards. `group` is the one that the store
 * was made for. If the parameters are cut, this and the next do nothing. */
enum status parameters_gather(const struct shard_store *store, const struct process_group *group,
                              struct error *err);

/* That gather, of flat parameters, while the next pass begins. A zeroed one has finished. */
struct pending_gather {
    struct collective *group;
    uint64_t *tickets; /* by bucket */
    uint64_t awaited, last;
};

/* The first tensors go first. */
void pending_gather_start(struct pending_gather *gather, const struct shard_store *store,
                          struct collective *group);
enum status pending_gather_await(struct pending_gather *gather, size_t bucket, struct error *err);
enum status pending_gather_finish(struct pending_gather *gather, struct error *err);
void pending_gather_free(struct pending_gather *gather);

/* Both of the first two, among some of that group's workers, who hold every shard between them. A shard's
 * first holder that is left stands in for its owner. `ranks` has each old rank's rank in `group`, or
 * SIZE_MAX. */
enum status parameters_gather_among(const struct shard_store *store, const struct process_group *group,
                                    const size_t *ranks, struct error *err);
