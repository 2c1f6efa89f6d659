#include "worker/loop/compute.h"

void compute_assign(struct compute *compute, const struct dataset *data, size_t batch)
{
    assignment_make(&compute->assignment, &compute->batching, data, batch, compute->replica->group.rank);
}

/* Room for all that a step uploads, the prefetch included. Past the limit, a step waits more than once. */
static enum status reserve_uploads(struct compute *compute, struct error *err)
{
    enum { MAX_BYTES = 256 << 20, SLACK = 256 /* for alignment */ };
    struct device *device = compute->pass.device;
    compute_assign(compute, compute->batching.train, 0);

    size_t each = pass_upload_bytes(&compute->pass) + SLACK, uploads = 1 + compute->assignment.most_passes;
    size_t bytes = each * size_min(uploads, 1 + MAX_BYTES / each) + DEVICE_CHUNK_BYTES; /* and the vote */
    return device->ops->reserve(device, bytes, err);
}

/* A mirror's shard is updated just as the owner's is. */
static void add_shard(struct compute *compute, const struct workload *workload, size_t shard)
{
    const struct replica *replica = compute->replica;
    const struct shard_store *store = &replica->store;
    bool rounds = replica->partition.sharding->update_rounds && store->parameters &&
                  shard == partition_own_shard(&replica->partition, store->rank);
    for (size_t tensor = 0; tensor < workload->model.tensor_count; tensor++) {
        struct range part = partition_part(&replica->partition, tensor, shard);
        if (part.count == 0)
            continue;

        struct update_span span = {
            .parameters = shard_store_at(store, shard, STATE_WEIGHTS, tensor, part.first),
            .gradient = shard_store_gradient(store, replica->gradients, shard, tensor, part.first),
            .first_moment = shard_store_at(store, shard, STATE_FIRST_MOMENT, tensor, part.first),
            .second_moment = shard_store_at(store, shard, STATE_SECOND_MOMENT, tensor, part.first),
            .count = part.count,
            .rounded = rounds ? shard_store_parameter(store, tensor, part.first) : NULL,
        };
        optimizer_add(&compute->optimizer, tensor, workload->model.tensors[tensor].name, span);
    }
}

/* Whether other workers read this one's parameters straight from its memory. */
static bool is_read_in_place(const struct replica *replica)
{
    return partition_is_sharded(&replica->partition) && !replica->partition.cuts_parameters &&
           !collective_overlaps(replica->group.collective);
}

static enum status explain(enum status status, const char *what, struct error *err)
{
    if (status == STATUS_NO_MEMORY)
        error_advise(err, "a smaller trainer.micro_batch_size would help");
    return status == STATUS_OK ? status : error_wrap(err, status, "%s", what);
}

enum status compute_open(struct compute *compute, const struct workload *workload,
                         const struct replica *replica, struct error *err)
{
    struct device *device = replica->store.device;
    struct batching batching = workload_batching(workload, replica->group.world_size);
    *compute = (struct compute){
        .generation = replica->group.generation,
        .replica = replica,
        .batching = batching,
        .pass = {.workload = workload,
                 .layout = partition_parameter_layout(&replica->partition),
                 .precision = replica->partition.sharding->precision,
                 .micro_batch_size = batching.micro_batch_size,
                 .device = device,
                 .fused = workload_is_fused(workload) ? device->ops->fused : NULL,
                 .gradients = replica->gradients,
                 .parameters = replica->store.parameters,
                 .blocks = replica->blocks},
        .optimizer = {workload->job, device, .precision = replica->partition.sharding->precision,
                      .others_read = is_read_in_place(replica)},
    };
    for (size_t i = 0; i < replica->store.shard_count; i++)
        add_shard(compute, workload, replica->store.shards[i].index);

    enum status status = reserve_uploads(compute, err);
    if (status != STATUS_OK)
        return explain(status, "the batches", err);

    status = step_vote_open(&compute->vote, replica->partition.sharding, batching.score_count, device, err);
    if (status == STATUS_OK)
        status = pass_open(&compute->pass, err);
    return explain(status, "the activations", err);
}

void compute_close(struct compute *compute)
{
    assignment_free(&compute->assignment);
    pass_close(&compute->pass);
    step_vote_close(&compute->vote);
    optimizer_free(&compute->optimizer);
    *compute = (struct compute){0};
}
