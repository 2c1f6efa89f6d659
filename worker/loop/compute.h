/* What the built-in loop computes with in one generation: its passes, its optimizer and its ballot, made to
 * fit the engine's replica. Training thread only. */
#pragma once

#include "worker/data/assignment.h"
#include "worker/elastic/replica.h"
#include "worker/loop/step_vote.h"
#include "worker/model/pass.h"
#include "worker/optim/optimizer.h"

/* A zeroed one is closed. */
struct compute {
    uint64_t generation;
    const struct replica *replica; /* stale from a regroup until the next compute_open */
    struct batching batching;
    struct assignment assignment; /* the latest */
    struct pass pass;
    struct optimizer optimizer;
    struct step_vote vote;
};

/* Whatever it returns, the caller calls compute_close. */
enum status compute_open(struct compute *compute, const struct workload *workload,
                         const struct replica *replica, struct error *err);
void compute_close(struct compute *compute);

/* Makes this worker's assignment for that batch the latest. */
void compute_assign(struct compute *compute, const struct dataset *data, size_t batch);
