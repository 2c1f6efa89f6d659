#include "worker/train/station.h"

#include "base/memory.h"
#include "worker/collective/p2p_batch.h"

#include <stdlib.h>

/* Room for all that a step uploads, the prefetch included. Past the limit, a step waits more than once. */
static enum status reserve_uploads(struct station *station, struct error *err)
{
    enum { MOST_BYTES = 256 << 20, SLACK = 256 /* for alignment */ };
    const struct plan *plan = &station->plan;
    deal_batch(&station->deal, plan, &plan->workload->train, 0, station->rank);

    size_t each = pass_upload_bytes(plan) + SLACK, uploads = 1 + station->deal.most_stints;
    size_t bytes = each * size_min(uploads, 1 + MOST_BYTES / each) + DEVICE_CHUNK_BYTES; /* and the vote */
    return station->device->ops->reserve(station->device, bytes, err);
}

static enum status open_parameters(struct station *station, struct error *err)
{
    size_t bytes = station->plan.layout.length * type_size(station->plan.precision);
    if (station->plan.zero_stage == 0)
        return pool_allocate(&station->pool, bytes, &station->parameters, err);
    if (plan_may_share_parameters(&station->plan))
        return collective_allocate_common(station->group, bytes, &station->parameters, err);
    return collective_allocate(station->group, bytes, &station->parameters, err);
}

static enum status open_gradients(struct station *station, struct error *err)
{
    return gradients_create(&station->plan, station->rank, station->device, station->group,
                            &station->gradients, err);
}

static const struct holding *holding_of(const struct station *station, size_t shard)
{
    const struct holding *holding = station->holdings;
    while (holding->shard != shard)
        holding++;
    return holding;
}

static size_t offset_in(const struct plan *plan, size_t shard, size_t tensor, size_t element)
{
    return plan->zero_stage > 0 ? layout_in_shard(&plan->layout, tensor, element, shard)
                                : plan->layout.tensors[tensor].offset + element;
}

float *station_at(const struct station *station, size_t shard, enum state_array array, size_t tensor,
                  size_t element)
{
    float *memory = holding_of(station, shard)->arrays[array];
    if (memory)
        return memory + offset_in(&station->plan, shard, tensor, element);
    return array == STATE_WEIGHTS
               ? (float *)station->parameters + station->plan.layout.tensors[tensor].offset + element
               : NULL;
}

static void add_parts(struct station *station, const struct holding *holding)
{
    const struct plan *plan = &station->plan;
    const struct model *model = &plan->workload->model;
    const size_t *groups = plan->workload->cargo.groups;
    for (size_t tensor = 0; tensor < model->tensor_count; tensor++) {
        struct range part = plan_part(plan, tensor, holding->shard);
        if (part.count == 0)
            continue;

        struct update_span span = {
            .parameters = station_at(station, holding->shard, STATE_WEIGHTS, tensor, part.first),
            .gradient = holding->gradient
                            ? holding->gradient + offset_in(plan, holding->shard, tensor, part.first)
                            : gradients_summed(station->gradients, tensor, part.first),
            .first_moment = station_at(station, holding->shard, STATE_FIRST_MOMENT, tensor, part.first),
            .second_moment = station_at(station, holding->shard, STATE_SECOND_MOMENT, tensor, part.first),
            .count = part.count,
        };
        optimizer_add(&station->optimizer, tensor, groups ? groups[tensor] : 0, model->tensors[tensor].name,
                      span);
    }
}

static enum status add_holding(struct station *station, size_t shard, struct error *err)
{
    const struct plan *plan = &station->plan;
    size_t bytes = sizeof(float) * (plan->zero_stage > 0 ? plan->layout.shard_length : plan->layout.length);
    bool is_mirror = shard != plan_own_shard(plan, station->rank);
    struct holding *holding = APPEND(station->holdings, station->holding_count);
    holding->shard = shard;

    /* A guest may write to its parameters, and a copy would miss that. But an aborted gather on a GPU may
     * spoil them. */
    bool copies_weights = is_mirror && !(plan->workload->cargo.model && station->device->ops->is_host);
    enum status status =
        is_mirror ? pool_allocate(&station->pool, bytes, &holding->gradient, err) : STATUS_OK;
    for (size_t array = copies_weights || plan->precision != TROUPE_FLOAT32 ? STATE_WEIGHTS
                                                                            : STATE_FIRST_MOMENT;
         status == STATUS_OK && array < station->array_count; array++)
        status = pool_allocate(&station->pool, bytes, &holding->arrays[array], err);
    if (status == STATUS_OK)
        add_parts(station, holding);
    return status;
}

static enum status open_holdings(struct station *station, struct error *err)
{
    const JobSpec *job = station->plan.workload->job;
    station->optimizer = (struct optimizer){.job = job, .device = station->device};
    station->array_count = STATE_FIRST_MOMENT + optimizer_moments(job->optimizer);

    enum status status = STATUS_OK;
    for (size_t shard = 0; status == STATUS_OK && shard < station->plan.shard_count; shard++)
        if (plan_holds(&station->plan, station->rank, shard))
            status = add_holding(station, shard, err);
    return status;
}

static enum status open_pass(struct station *station, struct error *err)
{
    station->pass = (struct pass){
        .plan = &station->plan,
        .device = station->device,
        .gradients = station->gradients,
        .parameters = station->parameters,
    };
    enum status status = vote_open(&station->vote, &station->plan, station->device, station->group, err);
    return status == STATUS_OK ? pass_open(&station->pass, err) : status;
}

enum status station_open(struct station *station, struct error *err)
{
    static const struct {
        enum status (*open)(struct station *station, struct error *err);
        const char *what, *advice;
    } parts[] = {
        {reserve_uploads, "the batches", "a smaller trainer.micro_batch_size would help"},
        {open_parameters, "the parameters",
         "every worker holds them all, so only a smaller model would help"},
        {open_gradients, "the gradients", "more workers with trainer.zero_stage: 2 would help"},
        {open_holdings, "the optimizer's state", "more workers with trainer.zero_stage: 1 or 2 would help"},
        {open_pass, "the activations", "a smaller trainer.micro_batch_size would help"},
    };

    station->pool = (struct pool){.device = station->device};
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        enum status status = parts[i].open(station, err);
        if (status == STATUS_NO_MEMORY)
            error_advise(err, "%s", parts[i].advice);
        if (status != STATUS_OK)
            return error_wrap(err, status, "%s", parts[i].what);
    }
    return STATUS_OK;
}

void station_destroy(struct station *station)
{
    if (!station)
        return;

    if (station->group)
        collective_retire(station->group);
    deal_free(&station->deal);
    pass_close(&station->pass);
    vote_close(&station->vote);
    optimizer_free(&station->optimizer);
    free(station->holdings);
    pool_release(&station->pool);
    gradients_destroy(station->gradients);
    collective_destroy(station->group);
    plan_free(&station->plan);
    free(station->nodes);
    free(station);
}

enum status station_feed_mirrors(struct station *station, struct error *err)
{
    const struct plan *plan = &station->plan;
    if (plan->zero_stage == 0 || plan->copies == 1)
        return STATUS_OK;

    struct p2p_batch p2p_batch = {.rank = station->rank, .world_size = plan->world_size};
    for (size_t i = 0; i < plan->layout.bucket_count; i++) {
        const struct bucket *bucket = &plan->layout.buckets[i];
        size_t bytes = bucket->share * sizeof(float);
        for (size_t copy = 1; copy < plan->copies; copy++)
            p2p_batch_send(&p2p_batch, plan->holders[station->rank * plan->copies + copy],
                           gradients_share(station->gradients, bucket), bytes);
        for (const struct holding *holding = station->holdings;
             holding < station->holdings + station->holding_count; holding++)
            if (holding->gradient)
                p2p_batch_receive(&p2p_batch, holding->shard, holding->gradient + bucket->shard_offset,
                                  bytes);
    }
    return p2p_batch_run(&p2p_batch, station->group, err);
}

static void *parameters_at(const struct station *station, size_t offset)
{
    return (char *)station->parameters + offset * type_size(station->plan.precision);
}

static void round_masters(struct station *station, size_t to, size_t from, size_t count)
{
    const float *masters =
        holding_of(station, plan_own_shard(&station->plan, station->rank))->arrays[STATE_WEIGHTS];
    if (masters)
        station->device->ops->convert(station->device,
                                      vector_of(parameters_at(station, to), count, station->plan.precision),
                                      vector_of(masters + from, count, TROUPE_FLOAT32));
}

enum status station_gather(struct station *station, struct error *err)
{
    const struct layout *layout = &station->plan.layout;
    if (station->plan.zero_stage == 0) {
        round_masters(station, 0, 0, layout->length);
        return STATUS_OK;
    }

    uint64_t ticket = 0;
    for (size_t i = layout->bucket_count; i-- > 0;) {
        const struct bucket *bucket = &layout->buckets[i];
        round_masters(station, bucket->offset + station->rank * bucket->share, bucket->shard_offset,
                      bucket->share);
        struct operation gather = {OPERATION_ALL_GATHER,
                                   (enum item_type)type_size(station->plan.precision),
                                   parameters_at(station, bucket->offset),
                                   .count = bucket->share,
                                   .half_type = station->plan.precision,
                                   .purpose = "the gathering of the parameters"};
        ticket = collective_start(station->group, &gather);
    }
    return collective_wait(station->group, ticket, err);
}

enum status station_read(const struct station *station, size_t tensor, struct range elements, float *out,
                         struct error *err)
{
    uint32_t type = station->plan.precision;
    const void *source = parameters_at(station, station->plan.layout.tensors[tensor].offset + elements.first);
    if (type == TROUPE_FLOAT32)
        return station->device->ops->download(station->device, out, source, elements.count * sizeof *out,
                                              err);

    unsigned char *halves = memory_new(elements.count, 2);
    enum status status =
        station->device->ops->download(station->device, halves, source, elements.count * 2, err);
    elements_read((struct element){type == TROUPE_BFLOAT16 ? ELEMENT_BFLOAT : ELEMENT_FLOAT, 2, false},
                  halves, elements.count, out);
    free(halves);
    return status;
}
