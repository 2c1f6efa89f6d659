/* What to do after a failure, or any other change of the group. It is a pure function of what the members
 * have reported, so every worker comes to the same plan without a word to the others. Ranks are those of
 * `members`, where leavers come last. */
#pragma once

#include "rpc/proto/executor.pb-c.h"
#include "worker/zero/partition.h"

struct member_plan {
    bool is_survivor; /* it has the group's state, or will once it has passed the vote that it is in */
    bool takes_tally; /* of that vote, which another worker has passed */
    bool takes_state; /* the client's replicated state */
};

/* What one old shard has of one new shard. The giver may be the taker. */
struct transfer {
    size_t giver, taker;
    size_t old_shard, new_shard;
};

/* A zeroed one is empty. */
struct recovery_plan {
    /* No state is worth carrying over, or every copy of a shard is gone. Then the rest is empty. */
    bool restores;

    struct member_plan *members;
    size_t furthest;     /* who hands over the tally */
    size_t state_source; /* who sends the replicated state */

    /* The reshard is at the first boundary of at least this number. On their way there, the survivors may
     * have more operations to make together. */
    uint64_t boundary;
    bool has_operations_first;

    /* Where the shards are. */
    uint64_t old_generation;
    struct partition old;
    size_t *ranks; /* by rank in that generation: the worker's rank now, or SIZE_MAX if it is gone */

    struct transfer *transfers; /* those that `rank` takes part in, in an order that all follow */
    size_t transfer_count;
};

/* `target` is the partition of the workers that stay. */
void recovery_plan_make(struct recovery_plan *plan, const Members *members, const struct partition *target,
                        size_t rank);
void recovery_plan_free(struct recovery_plan *plan);

/* The elements of a tensor that a transfer moves. */
struct range transfer_part(const struct transfer *transfer, const struct partition *old,
                           const struct partition *target, size_t tensor);
