/* Starts a generation that has no state to carry over. */
#include "base/file.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"
#include "worker/checkpoint/writer.h"
#include "worker/elastic/fingerprint.h"
#include "worker/elastic/recovery.h"
#include "worker/zero/exchange.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Choosing the checkpoint */

/* `downloads` is for a node that does not share the job's folder of checkpoints. */
static enum status open_step(const struct rendezvous *rendezvous, const char *downloads, int64_t step,
                             struct checkpoint *out, struct error *err)
{
    bool is_shared = members_share_folder(rendezvous->members);
    char *path = output_checkpoint(is_shared ? rendezvous->members->folder : downloads, step);
    path_remove(downloads);
    enum status status =
        is_shared ? STATUS_OK : actor_download_checkpoint(rendezvous->actor, basename(path), path, err);
    if (status == STATUS_OK)
        status = checkpoint_open(path, true, out, err);
    free(path);
    return status;
}

/* The newest that can be read. Leaves `out` closed if there is none. One that other workers can read is not
 * damaged, so this worker fails, and the job does not go further back. */
static enum status open_newest(const struct rendezvous *rendezvous, const char *downloads,
                               struct checkpoint *out, struct error *err)
{
    const Members *members = rendezvous->members;
    for (size_t i = 0; i < members->n_checkpoints; i++) {
        int64_t step = members->checkpoints[i];
        enum status opened = open_step(rendezvous, downloads, step, out, err);
        if (opened != STATUS_OK && opened != STATUS_INVALID)
            return opened;

        double readers = opened == STATUS_OK;
        struct operation sum = {OPERATION_ALL_REDUCE, ITEM_DOUBLE, &readers, .count = 1, .is_on_host = true};
        enum status status = collective_run(rendezvous->stayers.collective, &sum, err);
        if (status != STATUS_OK || opened == STATUS_OK)
            return status;
        if (readers > 0)
            return error_wrap(err, STATUS_FAILED, "only other workers can read the checkpoint step-%" PRId64,
                              step);

        fprintf(stderr, "troupe: the checkpoint step-%" PRId64 " is damaged: %s\n", step, err->message);
        checkpoint_close(out);
    }
    return STATUS_OK;
}

/* Filling the shards */

struct loading {
    const struct elastic_client *client;
    const struct checkpoint *checkpoint; /* NULL at the start of a job */
    const struct shard_store *store;
};

/* Fills `array` with what the checkpoint has of `source`, or else with the first weights. */
static enum status load_array(const struct loading *loading, size_t shard, size_t array, size_t source,
                              size_t tensor, struct error *err)
{
    enum { CHUNK = DEVICE_CHUNK_BYTES / sizeof(float) };
    struct device *device = loading->store->device;
    const char *name = loading->client->sharding->tensors.entries[tensor].name;
    struct range part = partition_part(loading->store->partition, tensor, shard);
    enum status status = STATUS_OK;
    for (size_t done = 0; status == STATUS_OK && done < part.count; done += CHUNK) {
        struct range chunk = {part.first + done, size_min(CHUNK, part.count - done)};
        float *values =
            device->ops->stage(device, shard_store_at(loading->store, shard, array, tensor, chunk.first),
                               chunk.count * sizeof(float));
        if (loading->checkpoint)
            status =
                checkpoint_read(loading->checkpoint, sharding_array_name(loading->client->sharding, source),
                                name, chunk, values, err);
        else
            loading->client->first_weights(loading->client->context, tensor, chunk, values);
        device->ops->upload(device);
    }
    return status;
}

/* The array whose values it starts with, or SIZE_MAX for zeros. A job that resumes may have a new extra one.
 */
static size_t source_of(const struct loading *loading, size_t array)
{
    const struct sharding *sharding = loading->client->sharding;
    if (array < STATE_FIRST_EXTRA)
        return array == STATE_WEIGHTS || (loading->checkpoint && sharding_has_array(sharding, array))
                   ? array
                   : SIZE_MAX;

    const struct extra_array *extra = &sharding->extras[array - STATE_FIRST_EXTRA];
    if (loading->checkpoint && checkpoint_has_array(loading->checkpoint, extra->name))
        return array;
    return extra->starts_as_weights ? STATE_WEIGHTS : SIZE_MAX;
}

static enum status load_arrays(const struct loading *loading, const struct process_group *group,
                               struct error *err)
{
    const struct shard_store *store = loading->store;
    const struct sharding *sharding = loading->client->sharding;
    enum status status = STATUS_OK;
    for (size_t array = 0; array < sharding_array_limit(sharding); array++) {
        size_t source = source_of(loading, array);
        for (size_t i = 0; source != SIZE_MAX && i < store->shard_count; i++)
            for (size_t tensor = 0; status == STATUS_OK && tensor < sharding->tensors.count; tensor++)
                status = load_array(loading, store->shards[i].index, array, source, tensor, err);
    }
    parameters_take_own_weights(store);
    return status == STATUS_OK ? parameters_gather(store, group, err) : status;
}

static enum status find_parameter(const struct checkpoint *checkpoint, const struct tensor_entry *parameter,
                                  struct block_array *out, struct error *err)
{
    ProtobufCBinaryData stored = {0};
    enum status status =
        checkpoint_find_bytes(checkpoint, checkpoint_parameter_name(parameter->name), &stored, err);
    if (status == STATUS_OK && stored.len != parameter->bytes)
        status = error_set(err, STATUS_INVALID, "%s has %zu bytes, and not %zu", parameter->name, stored.len,
                           parameter->bytes);
    *out = (struct block_array){"", stored.data, stored.len, .is_on_host = true};
    return status == STATUS_OK ? status : error_wrap(err, status, "%s", checkpoint->folder);
}

/* `first` may be NULL. */
static enum status load_block(const struct loading *loading, size_t tensor, const struct block_array *first,
                              struct error *err)
{
    const struct elastic_client *client = loading->client;
    struct block_copy copy;
    enum status status =
        block_read(loading->checkpoint, client->sharding->tensors.entries[tensor].name, &copy, err);
    if (status == STATUS_OK && first)
        block_copy_prepend(&copy, *first);
    if (status == STATUS_OK)
        status = client->blocks.put(client->context, tensor, &copy.block, err);
    block_copy_free(&copy);
    return status;
}

static enum status load_tensor(const struct loading *loading, size_t tensor, struct error *err)
{
    const struct sharding *sharding = loading->client->sharding;
    const struct tensor_entry *parameter = &sharding->tensors.entries[tensor];
    bool is_in_block = sharding_has_parameters_in_blocks(sharding);
    struct block_array weights;
    enum status status = find_parameter(loading->checkpoint, parameter, &weights, err);
    if (status == STATUS_OK && !is_in_block)
        device_upload(loading->store->device, parameter->data, weights.data, weights.bytes);
    if (status == STATUS_OK &&
        partition_holds_tensor(loading->store->partition, loading->store->rank, tensor))
        status = load_block(loading, tensor, is_in_block ? &weights : NULL, err);
    checkpoint_forget_pages(loading->checkpoint);
    return status;
}

/* If rank 0 is lost, another's parameters become the first weights. So NCCL works on a copy, which it may
 * spoil. */
static enum status take_first_ranks(const struct tensor_entry *parameter, const struct process_group *group,
                                    struct device *device, struct error *err)
{
    struct operation broadcast = {OPERATION_BROADCAST, ITEM_BYTE, parameter->data, .count = parameter->bytes,
                                  .purpose = "the sharing of the first weights"};
    if (!collective_is_on_device(group->collective) || parameter->bytes == 0)
        return collective_run(group->collective, &broadcast, err);

    enum status status = device->ops->allocate(device, parameter->bytes, &broadcast.buffer, err);
    if (status != STATUS_OK)
        return status;

    device->ops->copy_bytes(device, broadcast.buffer, parameter->data, parameter->bytes);
    status = collective_run(group->collective, &broadcast, err);
    if (status == STATUS_OK)
        status = collective_fence(group->collective, broadcast.purpose, err);
    if (status == STATUS_OK)
        device->ops->copy_bytes(device, parameter->data, broadcast.buffer, parameter->bytes);
    device->ops->release(device, broadcast.buffer);
    return status;
}

/* With no checkpoint, every worker takes rank 0's parameters, and the blocks stay as the client has them. A
 * parameter that has no memory yet is the client's to make. */
static enum status load_tensors(const struct loading *loading, const struct process_group *group,
                                struct error *err)
{
    struct tensor_table tensors = loading->client->sharding->tensors;
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < tensors.count; i++) {
        if (loading->checkpoint)
            status = load_tensor(loading, i, err);
        else if (tensors.entries[i].data)
            status = take_first_ranks(&tensors.entries[i], group, loading->store->device, err);
    }
    return status;
}

static enum status fill_replica(const struct recovery *recovery, const struct checkpoint *checkpoint,
                                struct error *err)
{
    struct replica *replica;
    enum status status = recovery_add_replica(recovery, NULL, &replica, err);
    struct loading loading = {recovery->client, checkpoint->state ? checkpoint : NULL, &replica->store};
    bool has_blocks = recovery->client->sharding->kind == STATE_IN_BLOCKS;
    if (status == STATUS_OK)
        status = (has_blocks ? load_tensors : load_arrays)(&loading, &replica->group, err);
    if (status == STATUS_OK)
        status = recovery_confirm(&replica->group, replica->store.device, err);
    if (status != STATUS_OK)
        return status;

    replica->is_restored = replica->is_current = true;
    recovery->replicas->active = replica;
    return STATUS_OK;
}

/* The whole */

static enum status forget_state(const struct recovery *recovery, struct error *err)
{
    const struct elastic_client *client = recovery->client;
    enum status status = client->reset(client->context, err);
    replicas_free(recovery->replicas);
    progress__init(recovery->progress);
    return status;
}

/* A worker that differs from the rest has failed. If it is not known which is right, the job is refused. */
static enum status check_fingerprints(const struct recovery *recovery, struct error *err)
{
    const struct rendezvous *rendezvous = recovery->rendezvous;
    bool is_certain = false;
    size_t reference = fingerprint_find_reference(rendezvous->members, rendezvous->assignment, &is_certain);
    enum status status = recovery_begin(recovery, reference, err);
    if (status == STATUS_INVALID && !is_certain)
        error_advise(err, "rank 0 is at %s, and either may be the one that is wrong",
                     rendezvous->members->endpoints[0]->host);
    return status == STATUS_INVALID && is_certain ? STATUS_FAILED : status;
}

enum status recovery_restore(const struct recovery *recovery, struct error *err)
{
    const struct rendezvous *rendezvous = recovery->rendezvous;
    enum status status = forget_state(recovery, err);
    if (status == STATUS_OK)
        status = check_fingerprints(recovery, err);
    if (status != STATUS_OK || rendezvous_is_leaver(rendezvous))
        return status;

    const char *scratch = getenv(OUTPUT_SCRATCH_VARIABLE);
    char *downloads = string_format("%s/.restore-%d", scratch ? scratch : ".", getpid());
    struct checkpoint checkpoint = {0};
    status = open_newest(rendezvous, downloads, &checkpoint, err);
    if (status == STATUS_OK)
        status = recovery->client->restore(recovery->client->context, &rendezvous->stayers,
                                           rendezvous->members, &checkpoint, err);
    if (status == STATUS_OK)
        status = fill_replica(recovery, &checkpoint, err);

    checkpoint_close(&checkpoint);
    path_remove(downloads);
    free(downloads);
    return status;
}
