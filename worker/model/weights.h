/* The model's weights: the first ones, and reading the present ones. Training thread only. */
#pragma once

#include "worker/collective/process_group.h"
#include "worker/model/workload.h"
#include "worker/zero/shard_store.h"

/* Those that a job starts from: model.weights, or else drawn from the seed. */
void weights_fill_first(const struct workload *workload, size_t tensor, struct range elements, float *out);

struct weights_source {
    const struct workload *workload;
    const struct shard_store *store;
    const struct process_group *group; /* that the store was made for */
    int64_t step;                      /* for errors */

    /* NULL, or gives values on the host that stand in for a tensor's, or NULL if there are none. */
    const float *(*replacement)(const void *context, size_t tensor);
    const void *context;
};

/* Copies part of a parameter to the host. If the parameters are cut, that is a remote_read. */
enum status weights_read(const struct weights_source *source, size_t tensor, struct range elements,
                         float *out, struct error *err);
