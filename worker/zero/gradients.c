#include "worker/zero/gradients.h"

#include "base/memory.h"
#include "worker/collective/p2p_batch.h"

#include <stdlib.h>

struct tensor_state {
    bool used;     /* in this step */
    bool written;  /* so its memory is to be added to */
    bool released; /* in this round */
};

struct bucket_state {
    float *memory; /* NULL while it awaits a slot */
    size_t unreleased;
    uint64_t ticket;
};

struct slot {
    float *memory;
    size_t share;  /* the largest that fits */
    size_t bucket; /* that it last held */
};

struct gradients {
    const struct partition *partition;
    const struct layout *layout;
    size_t rank;
    struct device *device;
    struct collective *group;

    bool has_slots, keeps_only_shares;
    float *buffer;         /* the whole gradient, or only our shares */
    float *receive_buffer; /* in exact mode, every rank's part of our share of one bucket */
    void *comm_buffers[2]; /* bucket i travels in number i modulo the plan's count */
    struct tensor_state *tensors;
    struct bucket_state *buckets;
    struct slot *slots;
    size_t slot_count;

    bool is_first_round, is_last_round;
    size_t sent, received; /* buckets of this round, which go and arrive in order */
};

static enum status add_slot(struct gradients *gradients, struct slot **out, struct error *err);

enum status gradients_create(const struct partition *partition, size_t rank, struct device *device,
                             struct collective *group, struct gradients **out, struct error *err)
{
    const struct layout *layout = &partition->layout;
    struct gradients *gradients = memory_new(1, sizeof *gradients);
    *gradients = (struct gradients){
        .partition = partition,
        .layout = layout,
        .rank = rank,
        .device = device,
        .group = group,
        .has_slots = partition->slots > 0,
        .keeps_only_shares = partition->slots > 0 && !partition->reduces_to_all,
        .tensors = memory_new(layout->tensors.count, sizeof *gradients->tensors),
        .buckets = memory_new(layout->bucket_count, sizeof *gradients->buckets),
    };

    size_t length = gradients->keeps_only_shares ? layout->shard_length : layout->length;
    enum status status = collective_allocate(group, length * sizeof(float), &gradients->buffer, err);
    if (status == STATUS_OK && partition->sharding->is_exact)
        status = collective_allocate(group, layout->largest_share * layout->world_size * sizeof(float),
                                     &gradients->receive_buffer, err);

    for (size_t i = 0; status == STATUS_OK && i < partition->comm_buffers; i++)
        status = collective_allocate(
            group, layout->largest_share * layout->world_size * type_size(partition->sharding->precision),
            &gradients->comm_buffers[i], err);
    struct slot *slot;
    for (size_t i = 0; status == STATUS_OK && i < partition_slots(partition, collective_overlaps(group)); i++)
        status = add_slot(gradients, &slot, err);
    if (status != STATUS_OK) {
        gradients_destroy(gradients);
        return status;
    }

    for (size_t i = 0; !gradients->has_slots && i < layout->bucket_count; i++)
        gradients->buckets[i].memory = gradients->buffer + layout->buckets[i].offset;
    *out = gradients;
    return STATUS_OK;
}

void gradients_destroy(struct gradients *gradients)
{
    if (!gradients)
        return;

    for (size_t i = 0; i < gradients->slot_count; i++)
        collective_release(gradients->group, gradients->slots[i].memory);
    for (size_t i = 0; i < COUNT_OF(gradients->comm_buffers); i++)
        collective_release(gradients->group, gradients->comm_buffers[i]);
    collective_release(gradients->group, gradients->receive_buffer);
    collective_release(gradients->group, gradients->buffer);
    free(gradients->slots);
    free(gradients->buckets);
    free(gradients->tensors);
    free(gradients);
}

void gradients_begin_round(struct gradients *gradients, size_t round, size_t rounds)
{
    gradients->is_first_round = round == 0;
    gradients->is_last_round = round + 1 == rounds;
    gradients->sent = gradients->received = 0;

    for (size_t i = 0; i < gradients->layout->tensors.count; i++) {
        struct tensor_state *tensor = &gradients->tensors[i];
        tensor->used &= round > 0;
        tensor->written &= round > 0 && !gradients->has_slots;
        tensor->released = false;
    }
    for (size_t i = 0; i < gradients->layout->bucket_count; i++)
        gradients->buckets[i].unreleased = gradients->layout->buckets[i].tensors.count;
}

float *gradients_share(const struct gradients *gradients, const struct bucket *bucket)
{
    return gradients->buffer + (gradients->keeps_only_shares
                                    ? bucket->shard_offset
                                    : bucket->offset + gradients->rank * bucket->share);
}

/* Whether the round is summed one rank after another. A reduce-scatter would add the round's micro-batches to
 * each other first, or in any order. */
static bool sums_in_order(const struct gradients *gradients)
{
    return gradients->partition->sharding->is_exact &&
           (!gradients->is_first_round || !collective_sums_in_rank_order(gradients->group));
}

static enum status sum_in_order(struct gradients *gradients, const struct bucket *bucket, float *memory,
                                struct error *err)
{
    size_t world = gradients->layout->world_size, rank = gradients->rank,
           bytes = bucket->share * sizeof(float);
    struct p2p_batch p2p_batch = {.rank = rank, .world_size = world};
    for (size_t peer = 0; peer < world; peer++) {
        if (peer != rank) {
            p2p_batch_send(&p2p_batch, peer, memory + peer * bucket->share, bytes);
            p2p_batch_receive(&p2p_batch, peer, gradients->receive_buffer + peer * bucket->share, bytes);
        }
    }

    enum status status = p2p_batch_run(&p2p_batch, gradients->group, err);
    for (size_t from = 0; status == STATUS_OK && from < world; from++)
        gradients->device->ops->copy(gradients->device, gradients_share(gradients, bucket),
                                     (from == rank ? memory : gradients->receive_buffer) +
                                         from * bucket->share,
                                     bucket->share, from > 0 || !gradients->is_first_round);
    return status;
}

static bool sums_whole(const struct gradients *gradients)
{
    return gradients->partition->reduces_to_all && !gradients->has_slots;
}

/* Between a bucket's memory and its 16-bit copy: all of it on the way out, and on the way back what was
 * summed here.
 */
static void convert(struct gradients *gradients, size_t index, bool is_sending)
{
    size_t share = gradients->layout->buckets[index].share;
    struct range part = is_sending || sums_whole(gradients)
                            ? (struct range){0, share * gradients->layout->world_size}
                            : (struct range){gradients->rank * share, share};
    uint16_t *halves = gradients->comm_buffers[index % gradients->partition->comm_buffers];
    troupe_matrix narrow =
        vector_of(halves + part.first, part.count, gradients->partition->sharding->precision);
    troupe_matrix wide = vector_of(gradients->buckets[index].memory + part.first, part.count, TROUPE_FLOAT32);
    gradients->device->ops->convert(gradients->device, is_sending ? narrow : wide,
                                    is_sending ? wide : narrow);
}

/* Waits for the oldest bucket that is on its way. If it has a slot, keeps our share and frees that. */
static enum status await_bucket(struct gradients *gradients, struct error *err)
{
    const struct bucket *bucket = &gradients->layout->buckets[gradients->received];
    struct bucket_state *state = &gradients->buckets[gradients->received++];
    enum status status =
        sums_in_order(gradients) ? STATUS_OK : collective_wait(gradients->group, state->ticket, err);
    if (status == STATUS_OK && gradients->partition->comm_buffers > 0)
        convert(gradients, gradients->received - 1, false);
    if (status != STATUS_OK || !gradients->has_slots)
        return status;

    if (!sums_in_order(gradients))
        gradients->device->ops->copy(gradients->device, gradients_share(gradients, bucket),
                                     state->memory + gradients->rank * bucket->share, bucket->share,
                                     !gradients->is_first_round);
    state->memory = NULL;
    return STATUS_OK;
}

/* The smallest free slot that fits. */
static struct slot *find_slot(const struct gradients *gradients, size_t share)
{
    struct slot *best = NULL;
    for (size_t i = 0; i < gradients->slot_count; i++) {
        struct slot *slot = &gradients->slots[i];
        bool is_free = gradients->buckets[slot->bucket].memory != slot->memory;
        if (is_free && slot->share >= share && (!best || slot->share < best->share))
            best = slot;
    }
    return best;
}

/* A new slot fits any bucket that has none, so a model that finishes one before it begins the next
 * needs no more than the plan's. Each that it keeps open (as for tied weights) may add one, in step 1. */
static enum status add_slot(struct gradients *gradients, struct slot **out, struct error *err)
{
    const struct layout *layout = gradients->layout;
    size_t share = 0;
    for (size_t i = 0; i < layout->bucket_count; i++)
        if (!gradients->buckets[i].memory)
            share = size_max(share, layout->buckets[i].share);

    void *memory;
    enum status status =
        collective_allocate(gradients->group, share * layout->world_size * sizeof(float), &memory, err);
    if (status == STATUS_OK) {
        *out = APPEND(gradients->slots, gradients->slot_count);
        **out = (struct slot){.memory = memory, .share = share};
    }
    return status;
}

static enum status assign_slot(struct gradients *gradients, size_t bucket, struct error *err)
{
    if (gradients->buckets[bucket].memory)
        return STATUS_OK;

    struct slot *slot;
    while (!(slot = find_slot(gradients, gradients->layout->buckets[bucket].share))) {
        bool can_wait = gradients->received < gradients->sent;
        enum status status = can_wait ? await_bucket(gradients, err) : add_slot(gradients, &slot, err);
        if (status != STATUS_OK)
            return status;
        if (slot)
            break;
    }

    slot->bucket = bucket;
    gradients->buckets[bucket].memory = slot->memory;
    return STATUS_OK;
}

static float *memory_of(const struct gradients *gradients, size_t tensor)
{
    const struct placement *placement = &gradients->layout->placements[tensor];
    return gradients->buckets[placement->bucket].memory +
           (placement->offset - gradients->layout->buckets[placement->bucket].offset);
}

/* Tensors that this worker did not write count as zero. So must padding, which only a reused slot can have
 * dirtied. */
static void zero_unwritten(struct gradients *gradients, struct range tensors)
{
    for (size_t i = tensors.first; i < tensors.first + tensors.count; i++) {
        size_t extent = gradients->layout->placements[i].extent;
        size_t clean = gradients->has_slots ? gradients->layout->tensors.entries[i].count : extent;
        size_t from = gradients->tensors[i].written ? clean : 0;
        if (from < extent)
            gradients->device->ops->zero(gradients->device, memory_of(gradients, i) + from,
                                         (extent - from) * sizeof(float));
    }
}

static enum status send(struct gradients *gradients, struct error *err)
{
    const struct bucket *bucket = &gradients->layout->buckets[gradients->sent];
    struct bucket_state *state = &gradients->buckets[gradients->sent];
    enum status status = assign_slot(gradients, gradients->sent, err);
    size_t comm_buffers = gradients->partition->comm_buffers;
    if (status == STATUS_OK && comm_buffers > 0 && gradients->sent - gradients->received == comm_buffers)
        status = await_bucket(gradients, err);
    if (status != STATUS_OK)
        return status;
    zero_unwritten(gradients, bucket->tensors);
    gradients->sent++;
    if (sums_in_order(gradients))
        return sum_in_order(gradients, bucket, state->memory, err);

    struct operation operation = {OPERATION_REDUCE_SCATTER, ITEM_FLOAT, state->memory, .count = bucket->share,
                                  .purpose = "the sum of the gradients"};
    if (comm_buffers > 0) {
        convert(gradients, gradients->sent - 1, true);
        operation.type = ITEM_HALF;
        operation.half_type = gradients->partition->sharding->precision;
        operation.buffer = gradients->comm_buffers[(gradients->sent - 1) % comm_buffers];
    }
    if (sums_whole(gradients)) {
        operation.kind = OPERATION_ALL_REDUCE;
        operation.count *= gradients->layout->world_size;
    }
    state->ticket = collective_start(gradients->group, &operation, 1);
    return STATUS_OK;
}

enum status gradients_acquire(struct gradients *gradients, size_t tensor, float **out, bool *accumulate,
                              struct error *err)
{
    struct tensor_state *state = &gradients->tensors[tensor];
    if (state->released)
        return error_set(err, STATUS_FAILED, "asked for the gradient of %s after troupe_gradient_done",
                         gradients->layout->tensors.entries[tensor].name);

    enum status status = assign_slot(gradients, gradients->layout->placements[tensor].bucket, err);
    if (status != STATUS_OK)
        return status;

    *out = memory_of(gradients, tensor);
    *accumulate = state->written;
    state->used = state->written = true;
    return STATUS_OK;
}

enum status gradients_release(struct gradients *gradients, size_t tensor, struct error *err)
{
    if (!gradients->tensors[tensor].released)
        gradients->buckets[gradients->layout->placements[tensor].bucket].unreleased--;
    gradients->tensors[tensor].released = true;

    enum status status = STATUS_OK;
    while (status == STATUS_OK && (gradients->has_slots || gradients->is_last_round) &&
           gradients->sent < gradients->layout->bucket_count &&
           gradients->buckets[gradients->sent].unreleased == 0)
        status = send(gradients, err);
    return status;
}

/* For sums through slots that every worker needs whole. */
static enum status gather_shares(struct gradients *gradients, struct error *err)
{
    size_t count = gradients->layout->bucket_count;
    struct operation *gathers = memory_new(count, sizeof *gathers);
    for (size_t i = 0; i < count; i++) {
        const struct bucket *bucket = &gradients->layout->buckets[i];
        gathers[i] = (struct operation){OPERATION_ALL_GATHER, ITEM_FLOAT, gradients->buffer + bucket->offset,
                                        .count = bucket->share, .purpose = "the sum of the gradients"};
    }

    uint64_t ticket = collective_start(gradients->group, gathers, count);
    free(gathers);
    return collective_wait(gradients->group, ticket, err);
}

enum status gradients_end_round(struct gradients *gradients, struct error *err)
{
    enum status status = STATUS_OK;
    for (size_t tensor = gradients->layout->tensors.count; status == STATUS_OK && tensor-- > 0;)
        status = gradients_release(gradients, tensor, err);
    while (status == STATUS_OK && gradients->received < gradients->sent)
        status = await_bucket(gradients, err);
    if (status == STATUS_OK && gradients->is_last_round && gradients->has_slots &&
        !gradients->keeps_only_shares)
        status = gather_shares(gradients, err);
    return status;
}

bool gradients_used(const struct gradients *gradients, size_t tensor)
{
    return gradients->tensors[tensor].used;
}

/* In exact mode every tensor and every share starts at a multiple of SQUARES_BLOCK, and the padding is zero.
 * So no way of cutting the gradient changes the total. */
static void add_squares(const struct gradients *gradients, double *totals, const float *values, size_t count)
{
    const struct device_ops *ops = gradients->device->ops;
    (gradients->partition->sharding->is_exact ? ops->bin_squares : ops->add_squares)(gradients->device,
                                                                                     totals, values, count);
}

void gradients_add_squares(const struct gradients *gradients, double *totals)
{
    const struct layout *layout = gradients->layout;
    for (const struct bucket *bucket = layout->buckets; bucket < layout->buckets + layout->bucket_count;
         bucket++)
        add_squares(gradients, totals, gradients_share(gradients, bucket), bucket->share);
}

size_t gradients_sums_per_tensor(const struct gradients *gradients)
{
    return gradients->partition->sharding->is_exact ? SQUARES_BINS : 1;
}

void gradients_add_tensor_squares(const struct gradients *gradients, size_t tensor, double *totals)
{
    struct range ours = layout_owned(gradients->layout, tensor, gradients->rank);
    if (ours.count > 0)
        add_squares(gradients, totals, gradients_summed(gradients, tensor, ours.first),
                    round_up(ours.count, gradients->layout->multiple));
}

const float *gradients_summed(const struct gradients *gradients, size_t tensor, size_t element)
{
    const struct layout *layout = gradients->layout;
    return gradients->buffer + (gradients->keeps_only_shares
                                    ? layout_in_shard(layout, tensor, element, gradients->rank)
                                    : layout->placements[tensor].offset + element);
}
