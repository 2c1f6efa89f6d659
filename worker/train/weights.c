/* The parameters' way in and out. */
#include "base/fault.h"
#include "base/random.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"
#include "rpc/transport/stream.h"
#include "worker/collective/p2p_batch.h"
#include "worker/train/trainer.h"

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

static enum status fill(const struct workload *workload, const struct checkpoint *checkpoint,
                        enum state_array array, size_t index, struct range elements, float *out,
                        struct error *err)
{
    const struct tensor *tensor = &workload->model.tensors[index];
    if (checkpoint)
        return checkpoint_read(checkpoint, array, tensor->name, elements, out, err);

    if (workload->cargo.weights)
        memcpy(out, workload->cargo.weights[index] + elements.first, elements.count * sizeof *out);
    else if (workload->weights.stored)
        pretrained_read(&workload->weights, index, elements, out);
    else
        draw(tensor, random_key((uint64_t)workload->job->trainer->seed, RANDOM_WEIGHTS, index), elements,
             out);
    return STATUS_OK;
}

static enum status load_part(struct station *station, const struct checkpoint *checkpoint, size_t shard,
                             enum state_array array, size_t tensor, struct error *err)
{
    struct device *device = station->device;
    struct range part = plan_part(&station->plan, tensor, shard);
    enum status status = STATUS_OK;
    for (size_t done = 0; status == STATUS_OK && done < part.count; done += CHUNK) {
        struct range chunk = {part.first + done, size_min(CHUNK, part.count - done)};
        float *values = device->ops->stage(device, station_at(station, shard, array, tensor, chunk.first),
                                           chunk.count * sizeof(float));
        status = fill(station->plan.workload, checkpoint, array, tensor, chunk, values, err);
        device->ops->upload(device);
    }
    return status;
}

enum status weights_load(struct station *station, const struct checkpoint *checkpoint, struct error *err)
{
    const struct workload *workload = station->plan.workload;
    size_t arrays = checkpoint ? station->array_count : 1; /* moments start as zeros */
    enum status status = STATUS_OK;
    for (size_t i = 0; i < station->holding_count; i++)
        for (size_t array = 0; array < arrays; array++)
            for (size_t tensor = 0; status == STATUS_OK && tensor < workload->model.tensor_count; tensor++)
                status = load_part(station, checkpoint, station->holdings[i].shard, array, tensor, err);

    pretrained_forget_pages(&workload->weights);
    return status;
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

static void write_header(const struct workload *workload, const struct extra *extras, size_t count,
                         struct text *out)
{
    const struct model *model = &workload->model;
    struct header_entry *entries = memory_new(model->tensor_count + count, sizeof *entries), *entry = entries;
    for (const struct tensor *tensor = model->tensors; tensor < model->tensors + model->tensor_count;
         tensor++)
        *entry++ = (struct header_entry){tensor->name, "F32", tensor->shape, tensor->rank,
                                         tensor->count * sizeof(float)};
    for (size_t i = 0; i < count; i++)
        *entry++ = (struct header_entry){extras[i].name, extras[i].dtype, extras[i].shape, extras[i].rank,
                                         extras[i].bytes};

    struct strings metadata = {0};
    list_metadata(workload, &metadata);
    safetensors_write_entries(entries, model->tensor_count + count, &metadata, out);
    strings_free(&metadata);
    free(entries);
}

/* A file of weights on its way to the scheduler. */
struct sending {
    struct trainer *trainer;
    bool is_sender;    /* and does not just hand its master weights over */
    float *inbox;      /* for those of others; NULL if the parameters are sent */
    bool is_callbacks; /* and not the final model */
    FileChunk chunk;
    struct text bytes;
};

static void send_bytes(struct sending *sending)
{
    sending->chunk.data = message_bytes(&sending->bytes);
    actor_send_file(sending->trainer->actor, &sending->chunk);
    sending->chunk.offset += sending->bytes.length;
    text_truncate(&sending->bytes, 0);
}

/* Brings master weights from a shard's owner to rank 0. */
static enum status fetch_masters(const struct sending *sending, size_t shard, size_t tensor,
                                 struct range elements, float *out, struct error *err)
{
    struct station *station = sending->trainer->station;
    size_t bytes = elements.count * sizeof(float);
    float *masters = shard == station->rank
                         ? station_at(station, shard, STATE_WEIGHTS, tensor, elements.first)
                         : sending->inbox;

    struct p2p_batch p2p_batch = {.rank = station->rank, .world_size = station->plan.world_size};
    if (shard != 0 && station->rank == shard)
        p2p_batch_send(&p2p_batch, 0, masters, bytes);
    if (shard != 0 && station->rank == 0)
        p2p_batch_receive(&p2p_batch, shard, masters, bytes);
    enum status status = p2p_batch_run(&p2p_batch, station->group, err);
    return status == STATUS_OK && out
               ? station->device->ops->download(station->device, out, masters, bytes, err)
               : status;
}

/* No later vote would notice if the last update overflowed, so the values are checked on their way. */
static enum status send_part(struct sending *sending, size_t shard, size_t tensor, struct error *err)
{
    const struct trainer *trainer = sending->trainer;
    struct range part = plan_part(&trainer->station->plan, tensor, shard);
    for (size_t done = 0; done < part.count; done += CHUNK) {
        struct range chunk = {part.first + done, size_min(CHUNK, part.count - done)};
        float *values = sending->is_sender ? text_extend(&sending->bytes, chunk.count * sizeof(float)) : NULL;
        enum status status = sending->inbox ? fetch_masters(sending, shard, tensor, chunk, values, err)
                                            : station_read(trainer->station, tensor, chunk, values, err);
        if (status != STATUS_OK)
            return status;

        for (size_t i = 0; values && i < chunk.count; i++)
            if (!isfinite(values[i]))
                return error_set(err, STATUS_FAILED, "after step %" PRId64 ", %s is not finite",
                                 trainer->course->state->step, trainer->workload.model.tensors[tensor].name);
        if (sending->bytes.length >= STREAM_CHUNK_BYTES)
            send_bytes(sending);
    }
    return STATUS_OK;
}

static enum status send_weights(struct sending *sending, const char *name, struct error *err)
{
    const struct plan *plan = &sending->trainer->station->plan;
    file_chunk__init(&sending->chunk);
    sending->chunk.name = (char *)name;
    sending->chunk.is_kept_in_checkpoints = sending->is_callbacks;
    const struct extra *extras = NULL;
    size_t extra_count = 0;
    enum status status = sending->is_sender ? guest_list_extras(&extras, &extra_count, err) : STATUS_OK;
    if (sending->is_sender)
        write_header(plan->workload, extras, extra_count, &sending->bytes);

    for (size_t tensor = 0; tensor < plan->workload->model.tensor_count; tensor++)
        for (size_t shard = 0; status == STATUS_OK && shard < plan->shard_count; shard++)
            status = send_part(sending, shard, tensor, err);
    for (size_t i = 0; status == STATUS_OK && i < extra_count; i++) {
        text_append(&sending->bytes, extras[i].data, extras[i].bytes);
        send_bytes(sending);
    }

    sending->chunk.last = true;
    if (status == STATUS_OK && sending->is_sender) {
        FAULT_POINT("save");
        send_bytes(sending);
    }
    text_free(&sending->bytes);
    return status;
}

static void send_text(struct trainer *trainer, const char *name, const char *text)
{
    FileChunk chunk = FILE_CHUNK__INIT;
    chunk.name = (char *)name;
    chunk.data = (ProtobufCBinaryData){strlen(text), (uint8_t *)text};
    chunk.last = true;
    actor_send_file(trainer->actor, &chunk);
}

void weights_send_companions(struct trainer *trainer)
{
    const struct workload *workload = &trainer->workload;
    for (size_t i = 0; i < workload->model.file_count; i++)
        send_text(trainer, workload->model.files[i].name, workload->model.files[i].text);
    if (workload->schema.column_count == 0)
        return;

    char *json = schema_to_json(&workload->schema, true), *text = string_format("%s\n", json);
    send_text(trainer, OUTPUT_SCHEMA, text);
    free(text);
    free(json);
}

/* It waits for the scheduler, because the callback's state will outlive this worker and say that they are
 * saved. */
enum status weights_send(struct trainer *trainer, const char *name, struct error *err)
{
    weights_send_companions(trainer);
    enum status status = stamps_check(&trainer->workload.mapped_data, err);
    if (status == STATUS_OK)
        status = send_weights(&(struct sending){trainer, .is_sender = true, .is_callbacks = true}, name, err);
    return status == STATUS_OK ? actor_flush(trainer->actor, err) : status;
}

enum status weights_send_final(struct trainer *trainer, struct error *err)
{
    const struct station *station = trainer->station;
    struct sending sending = {trainer, .is_sender = station->rank == 0};
    bool needs_masters = station->plan.precision != TROUPE_FLOAT32;
    if (sending.is_sender)
        weights_send_companions(trainer);
    enum status status = needs_masters
                             ? collective_allocate(station->group, DEVICE_CHUNK_BYTES, &sending.inbox, err)
                             : STATUS_OK;
    return status == STATUS_OK && (sending.is_sender || needs_masters)
               ? send_weights(&sending, OUTPUT_MODEL, err)
               : status;
}
