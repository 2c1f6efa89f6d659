/* Holds a step's gradient while backward writes it, and sums it over the workers bucket by bucket,
 * as each is completed. Training thread only.
 *
 * A step is rounds, each with one backward pass or none. At stages 0 and 1 they accumulate in a full
 * buffer, which leaves in the last. From stage 2 there is no full buffer: a bucket is written into a
 * slot, leaves in every round, and only this worker's share is kept. All workers then need the same
 * number of rounds.
 *
 * Exact mode uses slots at every stage. Round r has the micro-batches r * world_size onwards, by rank, and
 * they are added to the sum so far one by one. So the sum runs through the micro-batches in order, whoever
 * computed them.
 *
 * Gradients are written and kept as floats. With a 16-bit precision they travel in it, except in exact mode.
 */
#pragma once

#include "worker/collective/collective.h"
#include "worker/zero/partition.h"

struct gradients;

/* Borrows its arguments. On success the caller owns *out. */
enum status gradients_create(const struct partition *partition, size_t rank, struct device *device,
                             struct collective *group, struct gradients **out, struct error *err);

/* Accepts NULL. No operation may be using them. */
void gradients_destroy(struct gradients *gradients);

void gradients_begin_round(struct gradients *gradients, size_t round, size_t rounds);

/* Where to write a tensor's gradient, and whether to add to what is there. */
enum status gradients_acquire(struct gradients *gradients, size_t tensor, float **out, bool *accumulate,
                              struct error *err);

/* The tensor is complete for this round. */
enum status gradients_release(struct gradients *gradients, size_t tensor, struct error *err);

/* Releases what the model did not. After the last round, waits until the sums are here. */
enum status gradients_end_round(struct gradients *gradients, struct error *err);

/* The rest is for after the last round. */

/* Whether this worker wrote the tensor in any round. */
bool gradients_used(const struct gradients *gradients, size_t tensor);

/* Adds this worker's part of the squared norm to device memory: one double, or in exact mode SQUARES_BINS. */
void gradients_add_squares(const struct gradients *gradients, double *totals);

/* The same for one tensor, in that many doubles. In exact mode, their sums over the workers do not depend on
 * how many those are. */
size_t gradients_sums_per_tensor(const struct gradients *gradients);
void gradients_add_tensor_squares(const struct gradients *gradients, size_t tensor, double *totals);

/* Where the sum arrives for this worker's share of a bucket, and for an element in that share, or for any
 * element if the partition reduces to all. Neither moves. */
float *gradients_share(const struct gradients *gradients, const struct bucket *bucket);
const float *gradients_summed(const struct gradients *gradients, size_t tensor, size_t element);
