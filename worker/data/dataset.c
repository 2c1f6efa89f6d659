#include "worker/data/dataset.h"

#include "base/memory.h"
#include "base/random.h"
#include "rpc/job/job.h"

#include <stdlib.h>

struct order order_of_epoch(const JobSpec *job, int64_t epoch)
{
    return (struct order){job->data->shuffle,
                          random_key((uint64_t)job->trainer->seed, RANDOM_SHUFFLE, (uint64_t)epoch)};
}

void dataset_open(struct dataset *dataset, SourceSpec *const *specs, size_t count, const char *key,
                  const NormalizeSpec *normalize, const struct source_request *request)
{
    *dataset = (struct dataset){.mean = (float)normalize->mean, .std = (float)normalize->std};
    dataset->ends = memory_new(count, sizeof *dataset->ends);
    if (request->format)
        dataset->format = *request->format;

    for (size_t i = 0; i < count; i++) {
        char *inner = job_source_key(key, i, count);
        struct source *source =
            faults_touch(request->faults, inner) ? NULL : source_open_arrays(specs[i], inner, request);
        if (source) {
            dataset->samples += source->samples;
            dataset->ends[dataset->source_count] = dataset->samples;
            *APPEND(dataset->sources, dataset->source_count) = source;
        }
        free(inner);
    }

    if (count > 0 && dataset->samples == 0 && !faults_touch(request->faults, key))
        faults_add(request->faults, key, "%s has no samples", specs[0]->x);
}

void dataset_close(struct dataset *dataset)
{
    for (size_t i = 0; i < dataset->source_count; i++)
        dataset->sources[i]->close(dataset->sources[i]);
    free(dataset->sources);
    free(dataset->ends);
    *dataset = (struct dataset){0};
}

struct sample {
    const struct source *source;
    size_t index;
};

static struct sample find_sample(const struct dataset *dataset, struct order order, size_t position)
{
    size_t index = order.is_shuffled ? random_permute(order.key, position, dataset->samples) : position;
    size_t low = 0, high = dataset->source_count - 1;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (index < dataset->ends[middle])
            high = middle;
        else
            low = middle + 1;
    }
    return (struct sample){dataset->sources[low], index - (low ? dataset->ends[low - 1] : 0)};
}

static void normalize(float *values, size_t count, float mean, float std)
{
    for (size_t i = 0; i < count; i++)
        values[i] = (values[i] - mean) / std;
}

void dataset_gather(const struct dataset *dataset, struct order order, struct range positions, float *inputs,
                    void *targets)
{
    _Static_assert(sizeof(int32_t) == sizeof(float), "either kind of target has the same stride");
    size_t width = dataset->format.inputs, target_width = sample_target_width(&dataset->format);

    struct sample next = find_sample(dataset, order, positions.first);
    for (size_t row = 0; row < positions.count; row++) {
        struct sample sample = next;
        if (row + 1 < positions.count) {
            next = find_sample(dataset, order, positions.first + row + 1);
            next.source->prefetch(next.source, next.index);
        }

        sample.source->read(sample.source, sample.index, inputs + row * width,
                            (float *)targets + row * target_width);
        if (dataset->mean != 0 || dataset->std != 1)
            normalize(inputs + row * width, width, dataset->mean, dataset->std);
    }
}
