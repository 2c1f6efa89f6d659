/* In each round the workers tell each other what they want, and its owners then send that. It goes by the
 * host, so that it is whole as soon as it arrives. */
#include "worker/zero/remote_reads.h"

#include "base/fault.h"
#include "base/memory.h"

#include <stdlib.h>

/* A worker that only serves has one with no elements. */
struct request {
    size_t array, tensor;
    struct range elements;
};

static enum status download(const struct shard_store *store, size_t shard, const struct request *request,
                            struct range part, float *out, struct error *err)
{
    const float *held = shard_store_at(store, shard, request->array, request->tensor, part.first);
    return store->device->ops->download(store->device, out, held, part.count * sizeof *out, err);
}

static enum status send_part(const struct shard_store *store, const struct process_group *group,
                             size_t reader, const struct request *request, struct error *err)
{
    struct range part =
        range_overlap(request->elements, partition_part(store->partition, request->tensor, store->rank));
    if (part.count == 0 || partition_holds(store->partition, reader, store->rank) ||
        !partition_is_sharded(store->partition))
        return STATUS_OK;

    FAULT_POINT("remote-read");
    float *copy = memory_new(part.count, sizeof *copy);
    enum status status = download(store, store->rank, request, part, copy, err);
    if (status == STATUS_OK)
        status = process_group_send_buffer(group, reader, copy, part.count * sizeof *copy, err);
    free(copy);
    return status;
}

static enum status collect_parts(const struct shard_store *store, const struct process_group *group,
                                 const struct request *request, float *out, struct error *err)
{
    enum status status = STATUS_OK;
    for (size_t shard = 0; status == STATUS_OK && shard < store->partition->shard_count; shard++) {
        struct range part =
            range_overlap(request->elements, partition_part(store->partition, request->tensor, shard));
        if (part.count == 0)
            continue;
        float *values = out + (part.first - request->elements.first);
        status = partition_holds(store->partition, store->rank, shard)
                     ? download(store, shard, request, part, values, err)
                     : process_group_receive_buffer(group, shard, values, part.count * sizeof *values, err);
    }
    return status;
}

/* All workers take the readers in the same order, so none waits for another that waits for it. */
static enum status run_round(const struct shard_store *store, const struct process_group *group,
                             struct request ours, float *out, bool *has_readers, struct error *err)
{
    struct request *all = memory_new(group->world_size, sizeof *all);
    all[group->rank] = ours;
    struct operation gather = {
        OPERATION_ALL_GATHER, ITEM_BYTE,          all,
        .count = sizeof *all, .is_on_host = true, .purpose = "the reading of the shards"};
    enum status status = collective_run(group->collective, &gather, err);

    *has_readers = false;
    for (size_t reader = 0; status == STATUS_OK && reader < group->world_size; reader++) {
        *has_readers |= all[reader].elements.count > 0;
        status = reader == group->rank ? collect_parts(store, group, &ours, out, err)
                                       : send_part(store, group, reader, &all[reader], err);
    }
    free(all);
    return status;
}

enum status remote_read(const struct shard_store *store, const struct process_group *group, size_t array,
                        size_t tensor, struct range elements, float *out, struct error *err)
{
    return run_round(store, group, (struct request){array, tensor, elements}, out, &(bool){false}, err);
}

enum status remote_reads_serve(const struct shard_store *store, const struct process_group *group,
                               struct error *err)
{
    enum status status = STATUS_OK;
    for (bool has_readers = true; status == STATUS_OK && has_readers;)
        status = run_round(store, group, (struct request){0}, NULL, &has_readers, err);
    return status;
}
