/* Moves the shards of an earlier generation to their new owners and mirrors. */
#include "base/memory.h"
#include "worker/collective/p2p_batch.h"
#include "worker/train/regroup.h"

#include <stdlib.h>

/* A worker that voted holds every gradient that it needs, so it can take the step that others took. */
bool post_is_usable(const HeldShards *post, const Endpoint *holder, const Endpoint *donor)
{
    return holder->step == donor->step ||
           (holder->step == donor->step - 1 && post->generation == donor->updated_in);
}

void inheritance_free(struct inheritance *inheritance)
{
    plan_free(&inheritance->plan);
    free(inheritance->ranks);
}

/* The rank in the roster that gives the shard to `taker`: the taker itself if it can, and otherwise the
 * holders take turns. SIZE_MAX if none is left. */
static size_t giver_of(const struct inheritance *inheritance, size_t shard, size_t taker)
{
    const struct plan *plan = &inheritance->plan;
    size_t giver = SIZE_MAX;
    for (size_t i = 0; i < plan->copies; i++) {
        size_t rank = inheritance->ranks[plan->holders[shard * plan->copies + (i + taker) % plan->copies]];
        if (rank == taker || giver == SIZE_MAX)
            giver = rank;
    }
    return giver;
}

static bool try_generation(const struct muster *muster, const Endpoint *donor, const HeldShards *sample,
                           struct inheritance *out)
{
    out->generation = sample->generation;
    plan_make(&out->plan, &muster->trainer->workload, sample->n_nodes, sample->nodes);
    out->ranks = memory_new(sample->n_nodes, sizeof *out->ranks);
    for (size_t old = 0; old < sample->n_nodes; old++)
        out->ranks[old] = SIZE_MAX;
    for (size_t rank = 0; rank < muster->roster->n_endpoints; rank++) {
        const Endpoint *holder = muster->roster->endpoints[rank];
        for (size_t i = 0; i < holder->n_held; i++)
            if (holder->held[i]->generation == out->generation &&
                post_is_usable(holder->held[i], holder, donor))
                out->ranks[holder->held[i]->rank] = rank;
    }

    bool is_complete = true;
    for (size_t shard = 0; shard < out->plan.shard_count; shard++)
        is_complete &= giver_of(out, shard, 0) != SIZE_MAX;
    if (!is_complete)
        inheritance_free(out);
    return is_complete;
}

/* NULL if there is none older than that. */
static const HeldShards *newest_post_before(const Members *roster, uint64_t generation)
{
    const HeldShards *newest = NULL;
    for (size_t rank = 0; rank < roster->n_endpoints; rank++) {
        for (size_t i = 0; i < roster->endpoints[rank]->n_held; i++) {
            const HeldShards *post = roster->endpoints[rank]->held[i];
            if (post->generation < generation && (!newest || post->generation > newest->generation))
                newest = post;
        }
    }
    return newest;
}

bool inheritance_find(const struct muster *muster, const Endpoint *donor, struct inheritance *out)
{
    for (const HeldShards *post = newest_post_before(muster->roster, UINT64_MAX); post;
         post = newest_post_before(muster->roster, post->generation))
        if (try_generation(muster, donor, post, out))
            return true;
    return false;
}

/* What one old shard has of one new shard, between two workers of which we are one or both. */
struct delivery {
    const struct station *from, *to; /* NULL where that end is not ours */
    size_t giver, taker, old_shard, new_shard;
};

static void deliver(const struct delivery *delivery, const struct plan *old, const struct plan *new,
                    struct p2p_batch *p2p_batch)
{
    size_t arrays = delivery->from ? delivery->from->array_count : delivery->to->array_count;
    for (size_t tensor = 0; tensor < old->workload->model.tensor_count; tensor++) {
        struct range both = range_overlap(plan_part(old, tensor, delivery->old_shard),
                                          plan_part(new, tensor, delivery->new_shard));
        for (size_t array = 0; both.count > 0 && array < arrays; array++) {
            float *source = delivery->from
                                ? station_at(delivery->from, delivery->old_shard, array, tensor, both.first)
                                : NULL;
            float *destination =
                delivery->to ? station_at(delivery->to, delivery->new_shard, array, tensor, both.first)
                             : NULL;
            if (source && destination)
                delivery->to->device->ops->copy(delivery->to->device, destination, source, both.count, false);
            else if (source)
                p2p_batch_send(p2p_batch, delivery->taker, source, both.count * sizeof(float));
            else
                p2p_batch_receive(p2p_batch, delivery->giver, destination, both.count * sizeof(float));
        }
    }
}

enum status shards_move(const struct muster *muster, const struct inheritance *inheritance,
                        const struct station *old, struct error *err)
{
    const struct plan *plan = &muster->station->plan;
    struct p2p_batch p2p_batch = {.rank = muster->rank, .world_size = muster->roster->n_endpoints};
    for (size_t holding = 0; holding < plan->shard_count * plan->copies; holding++) {
        for (size_t shard = 0; shard < inheritance->plan.shard_count; shard++) {
            size_t taker = plan->holders[holding], giver = giver_of(inheritance, shard, taker);
            struct delivery delivery = {giver == muster->rank ? old : NULL,
                                        taker == muster->rank ? muster->station : NULL,
                                        giver,
                                        taker,
                                        shard,
                                        holding / plan->copies};
            if (delivery.from || delivery.to)
                deliver(&delivery, &inheritance->plan, plan, &p2p_batch);
        }
    }
    return p2p_batch_run(&p2p_batch, muster->group, err);
}
