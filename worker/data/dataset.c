#include "worker/data/dataset.h"

#include "base/memory.h"
#include "base/random.h"
#include "rpc/job/job.h"

#include <stdlib.h>
#include <string.h>

struct order order_of_epoch(const struct dataset *dataset, size_t lane, const JobSpec *job, int64_t epoch)
{
    return (struct order){dataset->lanes[lane], job->data->shuffle,
                          random_shuffle_key((uint64_t)job->trainer->seed, lane, (uint64_t)epoch)};
}

size_t order_sample(struct order order, size_t position)
{
    return order.lane.first +
           (order.is_shuffled ? random_permute(order.key, position, order.lane.count) : position);
}

static struct source *open_source(const SourceSpec *spec, const char *key,
                                  const struct source_request *request)
{
    bool has_tokens = *spec->text || *spec->tokens;
    if (request->format && request->format->is_sequence != has_tokens) {
        diagnostics_add(request->diagnostics, key,
                        has_tokens ? "the model takes numbers, from {x, y} or {csv, label}, and not tokens"
                                   : "the model takes tokens, from {text} or {tokens}");
        return NULL;
    }
    return (has_tokens   ? source_open_tokens
            : *spec->csv ? source_open_table
                         : source_open_arrays)(spec, key, request);
}

static void add_source(struct dataset *dataset, const SourceSpec *spec, const char *key,
                       const struct source_request *request)
{
    struct source *source =
        diagnostics_cover(request->diagnostics, key) ? NULL : open_source(spec, key, request);
    if (source) {
        dataset->samples += source->samples;
        dataset->ends[dataset->source_count] = dataset->samples;
        *APPEND(dataset->sources, dataset->source_count) = source;
    }
}

void dataset_open(struct dataset *dataset, SourceSpec *const *specs, size_t count, size_t lanes,
                  const char *key, const NormalizeSpec *normalize, const struct source_request *given)
{
    struct source_request own = *given, *request = &own;
    *dataset =
        (struct dataset){.mean = (float)normalize->mean, .std = (float)normalize->std, .lane_count = lanes};
    dataset->ends = memory_new(count, sizeof *dataset->ends);
    dataset->lanes = memory_new(lanes, sizeof *dataset->lanes);
    if (request->format)
        dataset->format = *request->format;

    tables_prepare(specs, count, key, request);
    for (size_t lane = 0; lane < lanes; lane++) {
        size_t first = dataset->samples;
        for (size_t i = lane; i < count; i += lanes) {
            char *inner = job_source_key(key, i, count);
            add_source(dataset, specs[i], inner, request);
            free(inner);
        }
        dataset->lanes[lane] = (struct range){first, dataset->samples - first};
    }

    if (count > 0 && request->format && dataset->samples == 0 &&
        !diagnostics_cover(request->diagnostics, key))
        diagnostics_add(request->diagnostics, key, "%s has no samples%s", job_source_path(specs[0]),
                        dataset->format.is_sequence ? ": one takes a token more than the model's context"
                                                    : "");
    tables_finish(specs, count, key, request);
}

void dataset_close(struct dataset *dataset)
{
    for (size_t i = 0; i < dataset->source_count; i++)
        dataset->sources[i]->close(dataset->sources[i]);
    free(dataset->sources);
    free(dataset->ends);
    free(dataset->lanes);
    *dataset = (struct dataset){0};
}

uint64_t dataset_digest(const struct dataset *dataset, enum digest_part part)
{
    uint64_t digest = 0;
    for (size_t i = 0; i < dataset->source_count; i++)
        digest = random_bits(digest, dataset->sources[i]->digest(dataset->sources[i], part));
    return digest;
}

struct sample {
    const struct source *source;
    size_t index;
};

static struct sample find_sample(const struct dataset *dataset, struct order order, size_t position)
{
    size_t index = order_sample(order, position);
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

enum status dataset_gather(const struct dataset *dataset, struct order order, struct range positions,
                           float *inputs, void *targets, struct error *err)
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

        enum status status = sample.source->read(sample.source, sample.index, inputs + row * width,
                                                 (float *)targets + row * target_width, err);
        if (status != STATUS_OK)
            return status;
        if (dataset->mean != 0 || dataset->std != 1)
            normalize(inputs + row * width, width, dataset->mean, dataset->std);
    }
    return STATUS_OK;
}
