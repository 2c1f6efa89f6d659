/* The parameters' way in and out. */
#include "base/fault.h"
#include "base/random.h"
#include "rpc/proto/message.h"
#include "rpc/transport/stream.h"
#include "worker/train/trainer.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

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
                        enum strand strand, size_t index, struct range elements, float *out,
                        struct error *err)
{
    const struct tensor *tensor = &workload->model.tensors[index];
    if (checkpoint)
        return checkpoint_read(checkpoint, strand, tensor->name, elements, out, err);

    const struct stored_tensor *stored = safetensors_find(&workload->weights, tensor->name);
    if (stored)
        elements_read(stored->element, stored->data + elements.first * stored->element.size, elements.count,
                      out);
    else
        draw(tensor, random_key((uint64_t)workload->job->trainer->seed, RANDOM_WEIGHTS, index), elements,
             out);
    return STATUS_OK;
}

static enum status load_part(struct station *station, const struct checkpoint *checkpoint, size_t shard,
                             enum strand strand, size_t tensor, struct error *err)
{
    struct device *device = station->device;
    struct range part = plan_part(&station->plan, tensor, shard);
    enum status status = STATUS_OK;
    for (size_t done = 0; status == STATUS_OK && done < part.count; done += CHUNK) {
        struct range chunk = {part.first + done, size_min(CHUNK, part.count - done)};
        float *values = device->ops->stage(device, station_at(station, shard, strand, tensor, chunk.first),
                                           chunk.count * sizeof(float));
        status = fill(station->plan.workload, checkpoint, strand, tensor, chunk, values, err);
        device->ops->upload(device);
    }
    return status;
}

enum status weights_load(struct station *station, const struct checkpoint *checkpoint, struct error *err)
{
    const struct workload *workload = station->plan.workload;
    size_t strands = checkpoint ? station->strand_count : 1; /* moments start as zeros */
    enum status status = STATUS_OK;
    for (size_t i = 0; i < station->holding_count; i++)
        for (size_t strand = 0; strand < strands; strand++)
            for (size_t tensor = 0; status == STATUS_OK && tensor < workload->model.tensor_count; tensor++)
                status = load_part(station, checkpoint, station->holdings[i].shard, strand, tensor, err);

    if (workload->weights.owned.bytes) /* the file's pages need not stay resident */
        madvise((void *)workload->weights.owned.bytes, workload->weights.owned.size, MADV_DONTNEED);
    return status;
}

static void write_header(const struct model *model, struct text *out)
{
    struct stored_tensor *entries = memory_new(model->tensor_count, sizeof *entries);
    for (size_t i = 0; i < model->tensor_count; i++) {
        const struct tensor *tensor = &model->tensors[i];
        entries[i] =
            (struct stored_tensor){.name = tensor->name, .rank = tensor->rank, .count = tensor->count};
        memcpy(entries[i].shape, tensor->shape, sizeof tensor->shape);
    }
    safetensors_write_header(entries, model->tensor_count, out);
    free(entries);
}

static void send_bytes(struct trainer *trainer, FileChunk *chunk, struct text *bytes)
{
    chunk->data = message_bytes(bytes);
    actor_send_file(trainer->actor, chunk);
    chunk->offset += bytes->length;
    text_truncate(bytes, 0);
}

/* No later vote would notice if the last update overflowed, so the values are checked on their way. */
static enum status send_tensor(struct trainer *trainer, size_t index, FileChunk *chunk, struct text *bytes,
                               struct error *err)
{
    const struct station *station = trainer->station;
    const struct tensor *tensor = &trainer->workload.model.tensors[index];
    const float *values = station->parameters + station->plan.layout.tensors[index].offset;
    for (size_t at = 0; at < tensor->count; at += CHUNK) {
        size_t count = size_min(CHUNK, tensor->count - at);
        unsigned char *copy = text_extend(bytes, count * sizeof(float));
        enum status status =
            trainer->device->ops->download(trainer->device, copy, values + at, count * sizeof(float), err);
        if (status != STATUS_OK)
            return status;
        if (elements_find_unusable((struct element){ELEMENT_FLOAT, sizeof(float), false}, copy, count) <
            count)
            return error_set(err, STATUS_FAILED, "after step %" PRId64 ", %s is not finite",
                             trainer->course->state->step, tensor->name);

        if (bytes->length >= STREAM_CHUNK_BYTES)
            send_bytes(trainer, chunk, bytes);
    }
    return STATUS_OK;
}

enum status weights_send(struct trainer *trainer, const char *name, struct error *err)
{
    const struct model *model = &trainer->workload.model;
    FileChunk chunk = FILE_CHUNK__INIT;
    chunk.name = (char *)name;
    struct text bytes = {0};
    write_header(model, &bytes);

    enum status status = STATUS_OK;
    for (size_t tensor = 0; status == STATUS_OK && tensor < model->tensor_count; tensor++)
        status = send_tensor(trainer, tensor, &chunk, &bytes, err);
    FAULT_POINT("save");
    chunk.last = true;
    if (status == STATUS_OK)
        send_bytes(trainer, &chunk, &bytes);
    text_free(&bytes);
    return status;
}
