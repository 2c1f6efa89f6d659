#include "worker/model/weights.h"

#include "base/random.h"
#include "worker/zero/remote_reads.h"

#include <string.h>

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

enum status weights_read(const struct weights_source *source, size_t tensor, struct range elements,
                         float *out, struct error *err)
{
    const struct shard_store *store = source->store;
    const float *values = source->replacement ? source->replacement(source->context, tensor) : NULL;
    if (values) {
        memcpy(out, values + elements.first, elements.count * sizeof *out);
        return STATUS_OK;
    }
    if (!store->partition->cuts_parameters)
        return shard_store_read(store, tensor, elements, out, err);

    enum status status = remote_read(store, source->group, STATE_WEIGHTS, tensor, elements, out, err);
    for (size_t i = 0; i < elements.count; i++)
        out[i] = shard_store_rounded(store, out[i]);
    return status;
}
