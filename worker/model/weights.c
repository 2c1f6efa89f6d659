#include "worker/model/weights.h"

#include "base/fault.h"
#include "base/random.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"
#include "rpc/transport/stream.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { CHUNK = DEVICE_CHUNK_BYTES / sizeof(float) };

/* An element depends only on the seed, its tensor and its index, so any worker can make any part. */
static void draw(const struct tensor *tensor, uint64_t key, struct range part, float *out)
{
    for (size_t i = 0; i < part.count; i++) {
        double unit = tensor->start == TROUPE_UNIFORM  ? 2 * random_uniform(key, part.first + i) - 1
                      : tensor->start == TROUPE_NORMAL ? random_normal(key, part.first + i)
                                                       : 1;
        out[i] = (float)(tensor->scale * unit);
    }
}

void weights_fill_first(const struct workload *workload, size_t tensor, struct range elements, float *out)
{
    if (workload->weights.stored)
        pretrained_read(&workload->weights, tensor, elements, out);
    else
        draw(&workload->model.tensors[tensor],
             random_key((uint64_t)workload->job->trainer->seed, RANDOM_WEIGHTS, tensor), elements, out);
}

static void list_metadata(const struct workload *workload, struct strings *out)
{
    if (workload->schema.column_count > 0) {
        strings_add(out, string_copy(METADATA_SCHEMA));
        strings_add(out, schema_to_json(&workload->schema, false));
    }
    if (workload->model.config) {
        strings_add(out, string_copy(METADATA_CONFIG));
        strings_add(out, string_copy(workload->model.config));
    }
}

static void write_header(const struct workload *workload, struct text *out)
{
    const struct model *model = &workload->model;
    struct header_entry *entries = memory_new(model->tensor_count, sizeof *entries), *entry = entries;
    for (const struct tensor *tensor = model->tensors; tensor < model->tensors + model->tensor_count;
         tensor++)
        *entry++ = (struct header_entry){tensor->name, "F32", tensor->shape, tensor->rank,
                                         tensor->count * sizeof(float)};

    struct strings metadata = {0};
    list_metadata(workload, &metadata);
    safetensors_write_entries(entries, model->tensor_count, &metadata, out);
    strings_free(&metadata);
    free(entries);
}

enum status weights_read(const struct weights_source *source, size_t tensor, struct range elements,
                         float *out, struct error *err)
{
    const float *values = source->replacement ? source->replacement(source->context, tensor) : NULL;
    if (!values)
        return shard_store_read(source->store, tensor, elements, out, err);
    memcpy(out, values + elements.first, elements.count * sizeof *out);
    return STATUS_OK;
}

/* A file of weights on its way to the scheduler. */
struct upload {
    const struct weights_source *source;
    struct actor *actor;
    bool is_sender;    /* and does not just hand its shard over */
    bool is_callbacks; /* and not the final model */

    /* Set if an array of the shards is sent, such as the master weights, and not the parameters. */
    const struct process_group *group;
    size_t array;

    FileChunk chunk;
    struct text bytes;
};

static void send_bytes(struct upload *upload)
{
    upload->chunk.data = message_bytes(&upload->bytes);
    actor_send_file(upload->actor, &upload->chunk);
    upload->chunk.offset += upload->bytes.length;
    text_truncate(&upload->bytes, 0);
}

/* Brings part of an array from a shard's owner to rank 0, whose `values` it fills. It goes by the host, so
 * that it is whole as soon as it arrives. */
static enum status fetch_from_owner(const struct upload *upload, size_t shard, size_t tensor,
                                    struct range elements, float *values, struct error *err)
{
    const struct shard_store *store = upload->source->store;
    size_t bytes = elements.count * sizeof(float);
    if (shard != store->rank)
        return values ? process_group_receive_buffer(upload->group, shard, values, bytes, err) : STATUS_OK;

    float *held = shard_store_at(store, shard, upload->array, tensor, elements.first);
    float *copy = values ? NULL : memory_new(elements.count, sizeof *copy);
    enum status status =
        store->device->ops->download(store->device, values ? values : copy, held, bytes, err);
    if (status == STATUS_OK && copy)
        status = process_group_send_buffer(upload->group, 0, copy, bytes, err);
    free(copy);
    return status;
}

/* No later vote would notice if the last update overflowed, so the values are checked on their way. */
static enum status send_part(struct upload *upload, size_t shard, size_t tensor, struct error *err)
{
    const struct weights_source *source = upload->source;
    struct range part = partition_part(source->store->partition, tensor, shard);
    for (size_t done = 0; done < part.count; done += CHUNK) {
        struct range chunk = {part.first + done, size_min(CHUNK, part.count - done)};
        float *values = upload->is_sender ? text_extend(&upload->bytes, chunk.count * sizeof(float)) : NULL;
        enum status status = values && !upload->group
                                 ? weights_read(source, tensor, chunk, values, err)
                                 : fetch_from_owner(upload, shard, tensor, chunk, values, err);
        if (status != STATUS_OK)
            return status;

        for (size_t i = 0; values && i < chunk.count; i++)
            if (!isfinite(values[i]))
                return error_set(err, STATUS_FAILED, "after step %" PRId64 ", %s is not finite", source->step,
                                 source->workload->model.tensors[tensor].name);
        if (upload->bytes.length >= STREAM_CHUNK_BYTES)
            send_bytes(upload);
    }
    return STATUS_OK;
}

static enum status send_weights(struct upload *upload, const char *name, struct error *err)
{
    const struct workload *workload = upload->source->workload;
    file_chunk__init(&upload->chunk);
    upload->chunk.name = (char *)name;
    upload->chunk.is_kept_in_checkpoints = upload->is_callbacks;
    if (upload->is_sender)
        write_header(workload, &upload->bytes);

    enum status status = STATUS_OK;
    for (size_t tensor = 0; tensor < workload->model.tensor_count; tensor++)
        for (size_t shard = 0; status == STATUS_OK && shard < upload->source->store->partition->shard_count;
             shard++)
            status = send_part(upload, shard, tensor, err);

    upload->chunk.last = true;
    if (status == STATUS_OK && upload->is_sender) {
        FAULT_POINT("save");
        send_bytes(upload);
    }
    text_free(&upload->bytes);
    return status;
}

static void send_text(struct actor *actor, const char *name, const char *text)
{
    FileChunk chunk = FILE_CHUNK__INIT;
    chunk.name = (char *)name;
    chunk.data = (ProtobufCBinaryData){strlen(text), (uint8_t *)text};
    chunk.last = true;
    actor_send_file(actor, &chunk);
}

void weights_send_companions(const struct workload *workload, struct actor *actor)
{
    for (size_t i = 0; i < workload->model.file_count; i++)
        send_text(actor, workload->model.files[i].name, workload->model.files[i].text);
    if (workload->schema.column_count == 0)
        return;

    char *json = schema_to_json(&workload->schema, true), *text = string_format("%s\n", json);
    send_text(actor, OUTPUT_SCHEMA, text);
    free(text);
    free(json);
}

/* It waits, because the callback's state will outlive this worker and say that the weights are saved. */
enum status weights_send(const struct weights_source *source, struct actor *actor, const char *name,
                         struct error *err)
{
    weights_send_companions(source->workload, actor);
    enum status status = mapped_files_check(&source->workload->mapped_data, err);
    if (status == STATUS_OK)
        status =
            send_weights(&(struct upload){source, actor, .is_sender = true, .is_callbacks = true}, name, err);
    return status == STATUS_OK ? actor_flush(actor, err) : status;
}

enum status weights_send_array(const struct weights_source *source, size_t array,
                               const struct process_group *group, struct actor *actor, const char *name,
                               struct error *err)
{
    struct upload upload = {source,         actor,         group->rank == 0, .is_callbacks = true,
                            .group = group, .array = array};
    if (upload.is_sender)
        weights_send_companions(source->workload, actor);
    enum status status = send_weights(&upload, name, err);
    return status == STATUS_OK && upload.is_sender ? actor_flush(actor, err) : status;
}

enum status weights_send_final(const struct weights_source *source, const struct process_group *group,
                               struct actor *actor, struct error *err)
{
    bool has_masters = source->store->partition->sharding->precision != TROUPE_FLOAT32;
    struct upload upload = {source, actor, .is_sender = group->rank == 0, .group = has_masters ? group : NULL,
                            .array = STATE_WEIGHTS};
    enum status status = collective_fence(group->collective, "the saving of the weights", err);
    if (status == STATUS_OK && upload.is_sender)
        weights_send_companions(source->workload, actor);
    return status == STATUS_OK && (upload.is_sender || has_masters) ? send_weights(&upload, OUTPUT_MODEL, err)
                                                                    : status;
}
