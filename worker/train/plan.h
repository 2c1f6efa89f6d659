/* The arithmetic of a job on a number of workers: its steps, its shards and its memory. */
#pragma once

#include "worker/train/layout.h"
#include "worker/train/workload.h"

struct plan {
    const struct workload *workload;
    struct layout layout;
    size_t world_size;
    int zero_stage; /* 0 whatever the job says, if every worker would hold every shard */
    bool is_exact, scales_loss;
    uint32_t precision; /* of the parameters. If it is 16-bit, each shard has fp32 master weights. */
    size_t wires; /* 16-bit copies of buckets that may be on their way; with none, gradients travel as they
                     are */
    size_t batch_size;
    size_t micro_batch_size; /* the most that any pass gets */
    size_t slots; /* buckets in flight, if they leave in every round; a GPU fills one while another leaves */
    int64_t steps_per_epoch, total_steps;

    /* Shard s is rank s's own, and is mirrored by others. At stage 0 there is one, which all hold. */
    size_t shard_count, copies;
    size_t *holders; /* [shard_count][copies] */
};

/* Bytes on one worker's device. */
struct memory_use {
    size_t parameters, gradients, optimizer, activations;
    size_t checkpoint; /* on the host, while one is written */
};

/* `nodes` has a number for each rank's node; NULL puts them all on one. */
void plan_make(struct plan *plan, const struct workload *workload, size_t world_size, const uint32_t *nodes);

/* Accepts a zeroed one. */
void plan_free(struct plan *plan);

static inline size_t plan_own_shard(const struct plan *plan, size_t rank)
{
    return plan->zero_stage > 0 ? rank : 0;
}

bool plan_holds(const struct plan *plan, size_t rank, size_t shard);

/* What of a tensor lies in a shard, as its own elements. */
struct range plan_part(const struct plan *plan, size_t tensor, size_t shard);

/* Whether the workers of one node may keep one copy of the parameters between them. With mirrors they may
 * not: a worker that is killed in mid-update would tear it. Nor may a guest's, whose module is free to write
 * to its parameters. */
static inline bool plan_may_share_parameters(const struct plan *plan)
{
    return plan->zero_stage > 0 && plan->copies == 1 && !plan->workload->cargo.model;
}

/* With `shares_parameters`, each worker is charged its part of the one copy. */
struct memory_use plan_memory(const struct plan *plan, size_t rank, bool shares_parameters);
