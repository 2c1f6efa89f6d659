/* A vote is one small all-reduce that ends an operation. A worker casts its ballot only once it holds all
 * that it needs to go on, and all who pass get the same sums, the tally. It is taken on the host, so it also
 * confirms what NCCL has delivered: see collective.h. Training thread only. */
#pragma once

#include "rpc/proto/executor.pb-c.h"
#include "worker/collective/process_group.h"
#include "worker/elastic/recovery_plan.h"

/* Counts of the workers that the scheduler, or their node, has asked to stop. */
struct stop_votes {
    double pauses, interrupts;
};

struct ballot {
    const char *operation; /* as "the vote on a step"; workers that disagree about it are named */
    double *values;        /* this worker's numbers, which the tally replaces; there may be none */
    size_t count;

    /* NULL, or a place among the values that the engine fills and reads. See elastic_yield. */
    struct stop_votes *stops;

    /* NULL, or device memory in which kernels have written the values that follow the first `host_count`. */
    double *on_device;
    size_t host_count;
};

/* This worker's place in the sequence of votes. */
struct votes {
    Progress progress;
    struct text tally;            /* of the latest that it passed, for any survivor who missed it */
    Progress__Place place_before; /* where it was before the client's latest vote */
};

/* Once it has passed a vote of the client's, which may now change its state. */
void votes_leave_boundary(struct votes *votes);

/* After STATUS_BROKEN, others may have passed the vote all the same. */
enum status vote_cast(struct votes *votes, const struct process_group *group, struct device *device,
                      const struct ballot *ballot, struct error *err);

/* Everyone in a new generation calls it together. It ends any vote that was cut short. If the plan says that
 * this worker takes the tally, then it has passed that vote, and `votes->tally` is the result. */
enum status vote_settle(struct votes *votes, const struct process_group *everyone,
                        const struct recovery_plan *plan, struct error *err);
