#include "worker/elastic/recovery_plan.h"

#include "base/memory.h"

#include <stdlib.h>

/* Who is where */

static const Progress *progress_of(const Members *members, size_t rank)
{
    static const Progress none = PROGRESS__INIT;
    return members->endpoints[rank]->progress ? members->endpoints[rank]->progress : &none;
}

static bool has_state(const Members *members, size_t rank)
{
    return members->endpoints[rank]->n_held > 0;
}

static bool is_further(const Progress *a, const Progress *b)
{
    bool a_has_begun = a->place != PROGRESS__PLACE__BEFORE_BOUNDARY;
    bool b_has_begun = b->place != PROGRESS__PLACE__BEFORE_BOUNDARY;
    if (a_has_begun != b_has_begun)
        return a_has_begun;
    return a->boundary != b->boundary ? a->boundary > b->boundary : a->votes > b->votes;
}

/* SIZE_MAX if none has any state. */
static size_t find_furthest(const Members *members)
{
    size_t furthest = SIZE_MAX;
    for (size_t rank = 0; rank < members->n_endpoints; rank++)
        if (has_state(members, rank) &&
            (furthest == SIZE_MAX || is_further(progress_of(members, rank), progress_of(members, furthest))))
            furthest = rank;
    return furthest;
}

/* A vote passes only when all have cast their ballots, so those who took part are at most one apart. One who
 * is further behind had left the group. Votes that left the furthest at the same boundary changed nothing. */
static struct member_plan compare(const Progress *ours, const Progress *furthest)
{
    bool is_at_same_boundary = ours->place == PROGRESS__PLACE__AT_BOUNDARY &&
                               ours->place == furthest->place && ours->boundary == furthest->boundary;
    if (is_at_same_boundary || ours->votes == furthest->votes)
        return (struct member_plan){.is_survivor = true};

    bool missed_result = ours->is_voting && ours->votes + 1 == furthest->votes;
    return (struct member_plan){.is_survivor = missed_result, .takes_tally = missed_result};
}

/* The replicated state */

/* The survivor that was cut short in the earliest call, or else the furthest. */
static size_t find_state_source(const struct recovery_plan *plan, const Members *members)
{
    size_t source = plan->furthest;
    for (size_t rank = 0; rank < members->n_endpoints; rank++) {
        const Progress *candidate = progress_of(members, rank), *best = progress_of(members, source);
        if (plan->members[rank].is_survivor && candidate->was_cut_short &&
            (!best->was_cut_short || candidate->calls_done < best->calls_done))
            source = rank;
    }
    return source;
}

static void choose_state_takers(struct recovery_plan *plan, const Members *members, size_t world_size)
{
    plan->state_source = find_state_source(plan, members);
    const Progress *source = progress_of(members, plan->state_source);
    for (size_t rank = 0; rank < world_size; rank++)
        plan->members[rank].takes_state =
            !plan->members[rank].is_survivor ||
            (source->was_cut_short && progress_of(members, rank)->calls_done > source->calls_done);
}

/* The shards */

/* The taker itself if it can, and otherwise the holders take turns. SIZE_MAX if none is left. */
static size_t choose_giver(const struct recovery_plan *plan, size_t shard, size_t taker)
{
    size_t giver = SIZE_MAX;
    for (size_t i = 0; i < plan->old.copies; i++) {
        size_t rank = plan->ranks[partition_holder(&plan->old, shard, (i + taker) % plan->old.copies)];
        if (rank == taker || giver == SIZE_MAX)
            giver = rank;
    }
    return giver;
}

/* NULL if no survivor has one that is older than that. */
static const HeldShards *newest_before(const struct recovery_plan *plan, const Members *members,
                                       uint64_t generation)
{
    const HeldShards *newest = NULL;
    for (size_t rank = 0; rank < members->n_endpoints; rank++) {
        for (size_t i = 0; plan->members[rank].is_survivor && i < members->endpoints[rank]->n_held; i++) {
            const HeldShards *held = members->endpoints[rank]->held[i];
            if (held->generation < generation && (!newest || held->generation > newest->generation))
                newest = held;
        }
    }
    return newest;
}

/* See HeldShards.nodes. */
static const HeldShards *with_nodes(const Members *members, const HeldShards *sample)
{
    for (size_t rank = 0; sample->n_nodes == 0 && rank < members->n_endpoints; rank++)
        for (size_t i = 0; i < members->endpoints[rank]->n_held; i++)
            if (members->endpoints[rank]->held[i]->generation == sample->generation &&
                members->endpoints[rank]->held[i]->n_nodes > 0)
                sample = members->endpoints[rank]->held[i];
    return sample;
}

/* Returns whether the survivors have every shard of the sample's generation between them. */
static bool locate_shards(struct recovery_plan *plan, const Members *members, const struct sharding *sharding,
                          const HeldShards *sample)
{
    plan->old_generation = sample->generation;
    partition_free(&plan->old);
    partition_make(&plan->old, sharding, sample->n_nodes, sample->nodes);
    plan->ranks = memory_resize(plan->ranks, sample->n_nodes * sizeof *plan->ranks);
    for (size_t old = 0; old < sample->n_nodes; old++)
        plan->ranks[old] = SIZE_MAX;

    for (size_t rank = 0; rank < members->n_endpoints; rank++) {
        const Endpoint *endpoint = members->endpoints[rank];
        for (size_t i = 0; plan->members[rank].is_survivor && i < endpoint->n_held; i++)
            if (endpoint->held[i]->generation == sample->generation)
                plan->ranks[endpoint->held[i]->rank] = rank;
    }

    for (size_t shard = 0; shard < plan->old.shard_count; shard++)
        if (choose_giver(plan, shard, 0) == SIZE_MAX)
            return false;
    return true;
}

/* A reshard that was cut short leaves several generations of the same state. The newest whole one is used. */
static bool find_whole_generation(struct recovery_plan *plan, const Members *members,
                                  const struct sharding *sharding)
{
    for (const HeldShards *held = newest_before(plan, members, UINT64_MAX); held;
         held = newest_before(plan, members, held->generation))
        if (locate_shards(plan, members, sharding, with_nodes(members, held)))
            return true;
    return false;
}

struct range transfer_part(const struct transfer *transfer, const struct partition *old,
                           const struct partition *target, size_t tensor)
{
    return range_overlap(partition_part(old, tensor, transfer->old_shard),
                         partition_part(target, tensor, transfer->new_shard));
}

static bool is_empty(const struct transfer *transfer, const struct partition *old,
                     const struct partition *target)
{
    for (size_t tensor = 0; tensor < target->sharding->tensors.count; tensor++)
        if (transfer_part(transfer, old, target, tensor).count > 0)
            return false;
    return true;
}

static void list_transfers(struct recovery_plan *plan, const struct partition *target, size_t rank)
{
    for (size_t shard = 0; shard < target->shard_count; shard++) {
        for (size_t copy = 0; copy < target->copies; copy++) {
            size_t taker = partition_holder(target, shard, copy);
            for (size_t old = 0; old < plan->old.shard_count; old++) {
                struct transfer transfer = {choose_giver(plan, old, taker), taker, old, shard};
                if ((transfer.giver == rank || taker == rank) && !is_empty(&transfer, &plan->old, target))
                    *APPEND(plan->transfers, plan->transfer_count) = transfer;
            }
        }
    }
}

/* The whole */

static bool plan_to_go_on(struct recovery_plan *plan, const Members *members, const struct partition *target)
{
    plan->furthest = find_furthest(members);
    const Progress *furthest = plan->furthest == SIZE_MAX ? NULL : progress_of(members, plan->furthest);
    if (!furthest || furthest->place == PROGRESS__PLACE__BEFORE_BOUNDARY)
        return false;

    plan->has_operations_first = furthest->place == PROGRESS__PLACE__PAST_BOUNDARY;
    plan->boundary = furthest->boundary + plan->has_operations_first;
    plan->members = memory_new(members->n_endpoints, sizeof *plan->members);
    for (size_t rank = 0; rank < members->n_endpoints; rank++)
        if (has_state(members, rank))
            plan->members[rank] = compare(progress_of(members, rank), furthest);

    choose_state_takers(plan, members, target->world_size);
    return find_whole_generation(plan, members, target->sharding);
}

void recovery_plan_make(struct recovery_plan *plan, const Members *members, const struct partition *target,
                        size_t rank)
{
    *plan = (struct recovery_plan){0};
    if (plan_to_go_on(plan, members, target)) {
        list_transfers(plan, target, rank);
    } else {
        recovery_plan_free(plan);
        plan->restores = true;
    }
}

void recovery_plan_free(struct recovery_plan *plan)
{
    free(plan->members);
    partition_free(&plan->old);
    free(plan->ranks);
    free(plan->transfers);
    *plan = (struct recovery_plan){0};
}
