/* A job's batch sizes and step counts, on a number of workers. */
#pragma once

#include "worker/data/dataset.h"

struct batching {
    const JobSpec *job;
    const struct dataset *train;
    size_t world_size;
    size_t batch_size;       /* of a whole step */
    size_t micro_batch_size; /* the most that any pass gets */
    size_t score_count;      /* that a batch adds to. In exact mode each micro-batch has its own. */
    int64_t steps_per_epoch, total_steps; /* whatever the number of workers */
};

/* Borrows its arguments. */
struct batching batching_make(const JobSpec *job, const struct dataset *train, const struct dataset *val,
                              size_t world_size);
