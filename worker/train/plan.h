/* The arithmetic of a job on a number of workers: its steps, its shares and its memory. */
#pragma once

#include "worker/train/layout.h"
#include "worker/train/workload.h"

struct plan {
    const struct workload *workload;
    struct layout layout;
    int zero_stage; /* a lone worker has nothing to partition, and runs as stage 0 */
    size_t batch_size;
    size_t micro_batch_size; /* the most that any pass gets */
    size_t slots;            /* buckets in flight at stage 2: a GPU fills one while another leaves */
    int64_t steps_per_epoch, total_steps;
};

/* Bytes on one worker's device. */
struct memory_use {
    size_t parameters, gradients, optimizer, activations;
};

void plan_make(struct plan *plan, const struct workload *workload, size_t world_size);

/* Accepts a zeroed one. */
void plan_free(struct plan *plan);

/* The positions in an epoch's order that make batch `index`. The last may be short. */
struct range plan_batch(const struct plan *plan, const struct dataset *dataset, size_t index);

/* A rank's part of a batch, which may be empty. */
struct range plan_share(const struct plan *plan, struct range batch, size_t rank);

/* What of a tensor a rank updates, as offsets in the flat buffer. */
struct range plan_updated(const struct plan *plan, size_t tensor, size_t rank);

/* With `shares_parameters`, the workers hold one copy between them, and each is charged its part. */
struct memory_use plan_memory(const struct plan *plan, size_t rank, bool shares_parameters);
