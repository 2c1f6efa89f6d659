/* One worker's parameters, and the arrays of the shards that it holds, in device memory. Training thread
 * only.
 */
#pragma once

#include "worker/checkpoint/checkpoint.h"
#include "worker/zero/gradients.h"

/* An array that is NULL here lies elsewhere: the weights in the parameters, the gradient where its sum
 * arrives.
 */
struct shard {
    size_t index;
    float **arrays; /* from STATE_WEIGHTS on */
    float *gradient;
};

/* Zeroed but for the first three, which it borrows, it is empty. */
struct shard_store {
    const struct partition *partition;
    size_t rank;
    struct device *device;

    struct device_arena arena;
    void *parameters; /* flat, in the job's precision; NULL if they are cut, or the client's memory */
    struct shard *shards;
    size_t shard_count;
};

/* All workers call the first together. The parameters may lie in the collective's memory, so that must
 * outlive them. `old` is NULL, or an earlier generation's store of the same state. Arrays that it has just as
 * they are needed here become both stores', and need no copy. */
enum status shard_store_allocate_parameters(struct shard_store *store, const struct shard_store *old,
                                            struct collective *collective, struct error *err);
enum status shard_store_allocate_shards(struct shard_store *store, const struct shard_store *old,
                                        struct error *err);

/* For the summed gradients that the shards are sent. */
enum status shard_store_allocate_gradients(struct shard_store *store, struct error *err);
void shard_store_free_gradients(struct shard_store *store);

/* On a GPU: moves the parameters and the shards' arrays to the host, where the device can still read them. */
enum status shard_store_park(struct shard_store *store, struct error *err);

/* Leaves it empty. */
void shard_store_free(struct shard_store *store);

/* Where an element of a parameter lies, as passes see it. Not if the parameters are cut. */
void *shard_store_parameter(const struct shard_store *store, size_t tensor, size_t element);

/* Downloads part of such a parameter. */
enum status shard_store_read(const struct shard_store *store, size_t tensor, struct range elements,
                             float *out, struct error *err);

/* What a master weight is as a parameter. */
float shard_store_rounded(const struct shard_store *store, float weight);

/* The rest is for shards that this worker holds. */

const struct shard *shard_store_find(const struct shard_store *store, size_t index);

/* Where an element lies; NULL for a moment that the optimizer lacks. The rest of the tensor's part in that
 * shard follows it. */
float *shard_store_at(const struct shard_store *store, size_t index, size_t array, size_t tensor,
                      size_t element);

/* The same for the step's summed gradient, once gradients_send_to_holders has succeeded. */
const float *shard_store_gradient(const struct shard_store *store, const struct gradients *gradients,
                                  size_t index, size_t tensor, size_t element);

/* These change the weights of every shard that it holds. Its parameters must then be gathered. The first
 * takes a whole tensor from the host, and the second exchanges them with another array. */
enum status shard_store_write(const struct shard_store *store, size_t tensor, const float *values,
                              struct error *err);
enum status shard_store_swap(const struct shard_store *store, size_t array, struct error *err);
