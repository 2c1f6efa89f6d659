/* The model's weights: the first ones, and the safetensors files that a job sends to its results. Training
 * thread only. */
#pragma once

#include "worker/actor/actor.h"
#include "worker/collective/process_group.h"
#include "worker/model/workload.h"
#include "worker/zero/shard_store.h"

/* Those that a job starts from: model.weights, or else drawn from the seed. */
void weights_fill_first(const struct workload *workload, size_t tensor, struct range elements, float *out);

struct weights_source {
    const struct workload *workload;
    const struct shard_store *store;
    int64_t step; /* for errors */

    /* NULL, or gives values on the host that stand in for a tensor's, or NULL if there are none. */
    const float *(*replacement)(const void *context, size_t tensor);
    const void *context;
};

/* Copies part of a parameter to the host. */
enum status weights_read(const struct weights_source *source, size_t tensor, struct range elements,
                         float *out, struct error *err);

/* Sends the parameters as that file, for a callback, and waits until the scheduler has it. */
enum status weights_send(const struct weights_source *source, struct actor *actor, const char *name,
                         struct error *err);

/* The same for one of the shards' arrays. All workers of the store's group call it together, and rank 0
 * waits. */
enum status weights_send_array(const struct weights_source *source, size_t array,
                               const struct process_group *group, struct actor *actor, const char *name,
                               struct error *err);

/* Sends the final model, in full precision. All workers of the store's group call it together. */
enum status weights_send_final(const struct weights_source *source, const struct process_group *group,
                               struct actor *actor, struct error *err);

/* Sends the files that are needed beside weights, to use them. */
void weights_send_companions(const struct workload *workload, struct actor *actor);
