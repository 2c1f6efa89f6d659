/* The parameters' way in, around and out. */
#include "base/memory.h"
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

static void start_tensor(struct trainer *trainer, size_t index)
{
    const struct workload *workload = trainer->plan->workload;
    const struct tensor *tensor = &workload->model.tensors[index];
    const struct stored_tensor *stored = safetensors_find(&workload->weights, tensor->name);
    uint64_t key = random_key((uint64_t)workload->job->trainer->seed, RANDOM_WEIGHTS, index);
    struct range ours = plan_updated(trainer->plan, index, trainer->rank);
    struct device *device = trainer->device;

    for (size_t at = ours.first; at < ours.first + ours.count; at += CHUNK) {
        struct range part = {at - trainer->plan->layout.tensors[index].offset,
                             size_min(CHUNK, ours.first + ours.count - at)};
        float *values = device->ops->stage(device, trainer->parameters + at, part.count * sizeof(float));
        if (stored)
            elements_read(stored->element, stored->data + part.first * stored->element.size, part.count,
                          values);
        else
            draw(tensor, key, part, values);
        device->ops->upload(device);
    }
}

enum status weights_start(struct trainer *trainer, struct error *err)
{
    const struct workload *workload = trainer->plan->workload;
    for (size_t tensor = 0; tensor < workload->model.tensor_count; tensor++)
        start_tensor(trainer, tensor);

    if (workload->weights.owned.bytes) /* the file's pages need not stay resident */
        madvise((void *)workload->weights.owned.bytes, workload->weights.owned.size, MADV_DONTNEED);
    return weights_gather(trainer, err);
}

enum status weights_gather(struct trainer *trainer, struct error *err)
{
    const struct layout *layout = &trainer->plan->layout;
    if (trainer->plan->zero_stage == 0)
        return STATUS_OK;

    uint64_t ticket = 0;
    for (size_t i = layout->bucket_count; i-- > 0;) {
        const struct bucket *bucket = &layout->buckets[i];
        struct operation gather = {OPERATION_ALL_GATHER, ITEM_FLOAT, trainer->parameters + bucket->offset,
                                   .count = bucket->share};
        ticket = collective_start(trainer->group, &gather);
    }
    return collective_wait(trainer->group, ticket, err);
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

static void send_bytes(struct trainer *trainer, struct text *bytes, bool last)
{
    FileChunk chunk = FILE_CHUNK__INIT;
    chunk.name = "model.safetensors";
    chunk.data = message_bytes(bytes);
    chunk.last = last;
    actor_send_chunk(trainer->actor, &chunk);
    text_truncate(bytes, 0);
}

/* No later vote would notice if the last update overflowed, so the values are checked on their way. */
static enum status send_tensor(struct trainer *trainer, size_t index, struct text *bytes, struct error *err)
{
    const struct tensor *tensor = &trainer->plan->workload->model.tensors[index];
    const float *values = trainer->parameters + trainer->plan->layout.tensors[index].offset;
    for (size_t at = 0; at < tensor->count; at += CHUNK) {
        size_t count = size_min(CHUNK, tensor->count - at);
        unsigned char *copy = text_extend(bytes, count * sizeof(float));
        enum status status =
            trainer->device->ops->download(trainer->device, copy, values + at, count * sizeof(float), err);
        if (status != STATUS_OK)
            return status;
        if (elements_find_unusable((struct element){ELEMENT_FLOAT, sizeof(float), false}, copy, count) <
            count)
            return error_set(err, STATUS_FAILED, "after step %" PRId64 ", %s is not finite", trainer->step,
                             tensor->name);

        if (bytes->length >= STREAM_CHUNK_BYTES)
            send_bytes(trainer, bytes, false);
    }
    return STATUS_OK;
}

enum status weights_save(struct trainer *trainer, struct error *err)
{
    if (trainer->rank != 0)
        return STATUS_OK;

    const struct model *model = &trainer->plan->workload->model;
    struct text bytes = {0};
    write_header(model, &bytes);

    enum status status = STATUS_OK;
    for (size_t tensor = 0; status == STATUS_OK && tensor < model->tensor_count; tensor++)
        status = send_tensor(trainer, tensor, &bytes, err);
    if (status == STATUS_OK)
        send_bytes(trainer, &bytes, true);
    text_free(&bytes);
    return status;
}
