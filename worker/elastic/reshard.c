/* Carries the survivors' state over to a new generation. A further failure may cut any of it short, so
 * nothing here changes what a survivor had. */
#include "base/fault.h"
#include "base/memory.h"
#include "worker/collective/p2p_batch.h"
#include "worker/elastic/recovery.h"
#include "worker/zero/exchange.h"
#include "worker/zero/remote_reads.h"

#include <stdlib.h>

/* This worker's ends of the plan's transfers. */
struct reshard {
    const struct elastic_client *client;
    const struct recovery_plan *plan;
    const struct process_group *everyone;
    const struct partition *target;
    struct device *device;
    const struct replica *old; /* NULL unless it has one of the plan's generation */
    struct replica *new;       /* NULL on a leaver */
};

/* Replicated state */

struct client_state {
    struct text bytes;
    struct state_files files;
};

static void client_state_free(struct client_state *state)
{
    text_free(&state->bytes);
    state_files_close(&state->files);
}

static enum status give_client_state(const struct reshard *reshard, struct error *err)
{
    const struct process_group *everyone = reshard->everyone;
    struct client_state saved = {0};
    bool is_saved = false;
    enum status status = STATUS_OK;
    for (size_t rank = 0; status == STATUS_OK && rank < everyone->world_size; rank++) {
        if (!reshard->plan->members[rank].takes_state)
            continue;
        if (!is_saved)
            status = reshard->client->save(reshard->client->context, &saved.bytes, &saved.files, err);
        is_saved = true;
        if (status == STATUS_OK)
            status = process_group_send(everyone, rank, &saved.bytes, err);
        if (status == STATUS_OK)
            status = state_files_send(&saved.files, everyone, rank, err);
    }
    client_state_free(&saved);
    return status;
}

/* On a worker that takes it, fills `state`. */
static enum status move_client_state(const struct reshard *reshard, struct client_state *state,
                                     struct error *err)
{
    const struct recovery_plan *plan = reshard->plan;
    const struct process_group *everyone = reshard->everyone;
    if (!plan->members[everyone->rank].takes_state)
        return everyone->rank == plan->state_source ? give_client_state(reshard, err) : STATUS_OK;

    enum status status = process_group_receive(everyone, plan->state_source, &state->bytes, err);
    return status == STATUS_OK ? state_files_receive(&state->files, everyone, plan->state_source, err)
                               : status;
}

/* Arrays */

static void list_arrays(const struct reshard *reshard, const struct transfer *transfer, size_t tensor,
                        struct p2p_batch *batch)
{
    struct range part = transfer_part(transfer, &reshard->plan->old, reshard->target, tensor);
    const struct shard_store *from = transfer->giver == batch->rank ? &reshard->old->store : NULL;
    const struct shard_store *to = transfer->taker == batch->rank ? &reshard->new->store : NULL;
    const struct sharding *sharding = reshard->target->sharding;

    for (size_t array = 0; part.count > 0 && array < sharding_array_limit(sharding); array++) {
        if (!sharding_has_array(sharding, array))
            continue;
        float *source = from ? shard_store_at(from, transfer->old_shard, array, tensor, part.first) : NULL;
        float *destination = to ? shard_store_at(to, transfer->new_shard, array, tensor, part.first) : NULL;
        if (source == destination) /* the new store has taken the array over */
            continue;
        if (source && destination)
            reshard->device->ops->copy(reshard->device, destination, source, part.count, false);
        else if (source)
            p2p_batch_send(batch, transfer->taker, source, part.count * sizeof(float));
        else
            p2p_batch_receive(batch, transfer->giver, destination, part.count * sizeof(float));
    }
}

/* The weights move with the moments, and the new parameters are then gathered from them. */
static enum status move_arrays(const struct reshard *reshard, struct error *err)
{
    struct p2p_batch batch = {.rank = reshard->everyone->rank, .world_size = reshard->everyone->world_size};
    for (size_t i = 0; i < reshard->plan->transfer_count; i++)
        for (size_t tensor = 0; tensor < reshard->target->sharding->tensors.count; tensor++)
            list_arrays(reshard, &reshard->plan->transfers[i], tensor, &batch);

    enum status status = p2p_batch_run(&batch, reshard->everyone->collective, err);
    FAULT_POINT("regroup-move");
    if (status != STATUS_OK || !reshard->new)
        return status;

    parameters_take_own_weights(&reshard->new->store);
    status = parameters_gather(&reshard->new->store, &reshard->new->group, err);
    return status == STATUS_OK ? recovery_confirm(&reshard->new->group, reshard->device, err) : status;
}

/* Blocks */

/* The blocks that a worker is sent. The client gets none until all are known to be whole, since one may
 * replace a block that an older replica still counts on. */
struct arrivals {
    struct arrival {
        size_t tensor;
        struct block_copy copy;
    } * items;
    size_t count;
};

static enum status list_block(const struct reshard *reshard, const struct transfer *transfer, size_t tensor,
                              struct p2p_batch *batch, struct arrivals *arrivals, struct error *err)
{
    const struct elastic_client *client = reshard->client;
    if (transfer->giver == transfer->taker ||
        transfer_part(transfer, &reshard->plan->old, reshard->target, tensor).count == 0)
        return STATUS_OK;

    if (transfer->giver == reshard->everyone->rank) {
        struct block block = {0};
        enum status status = client->blocks.get(client->context, tensor, &block, err);
        return status == STATUS_OK ? block_send(&block, reshard->everyone, transfer->taker, batch, err)
                                   : status;
    }

    struct arrival *arrival = APPEND(arrivals->items, arrivals->count);
    arrival->tensor = tensor;
    return block_receive(reshard->everyone, transfer->giver, reshard->device, batch, &arrival->copy, err);
}

/* At a boundary the client's own parameters are whole on every survivor, so only newcomers are sent any. */
static void list_parameters(const struct reshard *reshard, struct p2p_batch *batch)
{
    struct tensor_table tensors = reshard->target->sharding->tensors;
    size_t source = reshard->plan->state_source;
    for (size_t rank = 0; rank < reshard->target->world_size; rank++) {
        for (size_t i = 0; !reshard->plan->members[rank].is_survivor && i < tensors.count; i++) {
            size_t bytes = tensors.entries[i].bytes;
            if (batch->rank == source)
                p2p_batch_send(batch, rank, tensors.entries[i].data, bytes);
            else if (batch->rank == rank)
                p2p_batch_receive(batch, source, tensors.entries[i].data, bytes);
        }
    }
}

static enum status transfer_blocks(const struct reshard *reshard, struct arrivals *arrivals,
                                   struct error *err)
{
    const struct process_group *everyone = reshard->everyone;
    struct p2p_batch batch = {.rank = everyone->rank, .world_size = everyone->world_size};
    enum status status = STATUS_OK;
    for (size_t i = 0; i < reshard->plan->transfer_count; i++)
        for (size_t tensor = 0; status == STATUS_OK && tensor < reshard->target->sharding->tensors.count;
             tensor++)
            status = list_block(reshard, &reshard->plan->transfers[i], tensor, &batch, arrivals, err);
    if (!sharding_has_parameters_in_blocks(reshard->target->sharding))
        list_parameters(reshard, &batch);

    if (status == STATUS_OK)
        status = p2p_batch_run(&batch, everyone->collective, err);
    p2p_batch_clear(&batch);
    return status == STATUS_OK ? recovery_confirm(everyone, reshard->device, err) : status;
}

static enum status move_blocks(const struct reshard *reshard, struct error *err)
{
    const struct elastic_client *client = reshard->client;
    struct arrivals arrivals = {0};
    enum status status = transfer_blocks(reshard, &arrivals, err);
    for (struct arrival *arrival = arrivals.items; arrival < arrivals.items + arrivals.count; arrival++) {
        if (status == STATUS_OK)
            status = client->blocks.put(client->context, arrival->tensor, &arrival->copy.block, err);
        block_copy_free(&arrival->copy);
    }
    free(arrivals.items);
    FAULT_POINT("regroup-move");
    return status;
}

/* The whole */

/* The client sees the new replica while it loads its state, and may read its parameters. */
static enum status activate(const struct reshard *reshard, struct replicas *replicas,
                            struct client_state *state, struct error *err)
{
    struct replica *previous = replicas->active;
    replicas->active = reshard->new;
    enum status status =
        reshard->plan->members[reshard->everyone->rank].takes_state
            ? reshard->client->load(reshard->client->context, &state->bytes, &state->files, err)
            : STATUS_OK;
    reshard->new->is_current = status == STATUS_OK;
    if (status != STATUS_OK && previous && previous->is_current)
        replicas->active = previous;

    return status == STATUS_OK && reshard->target->cuts_parameters
               ? remote_reads_serve(&reshard->new->store, &reshard->new->group, err)
               : status;
}

enum status recovery_reshard(const struct recovery *recovery, const struct recovery_plan *plan,
                             struct error *err)
{
    const struct rendezvous *rendezvous = recovery->rendezvous;
    if (!plan->members[rendezvous->everyone.rank].is_survivor)
        replicas_invalidate(recovery->replicas);
    recovery->progress->place = PROGRESS__PLACE__AT_BOUNDARY;

    struct reshard reshard = {
        recovery->client,      plan,
        &rendezvous->everyone, &rendezvous->partition,
        rendezvous->device,    .old = replicas_find(recovery->replicas, plan->old_generation)};
    struct client_state state = {0};
    enum status status = recovery_begin(recovery, plan->state_source, err);
    FAULT_POINT("regroup-course");
    if (status == STATUS_OK)
        status = move_client_state(&reshard, &state, err);
    if (status == STATUS_OK && !rendezvous_is_leaver(rendezvous))
        status = recovery_add_replica(recovery, reshard.old, &reshard.new, err);
    FAULT_POINT("regroup-open");
    if (status == STATUS_OK)
        status =
            (recovery->client->sharding->kind == STATE_IN_BLOCKS ? move_blocks : move_arrays)(&reshard, err);
    if (status == STATUS_OK && reshard.new)
        status = activate(&reshard, recovery->replicas, &state, err);
    client_state_free(&state);
    return status;
}
