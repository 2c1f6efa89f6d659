/* A list of sources, one after another, read in an epoch's order and normalised. */
#pragma once

#include "base/numbers.h"
#include "worker/data/source.h"

#include <stdint.h>

/* A zeroed one is empty. */
struct dataset {
    size_t samples;
    struct sample_format format;
    float mean, std;
    struct source **sources;
    size_t *ends; /* of each source, in the whole */
    size_t source_count;
};

/* Where an epoch's positions lead. Zeroed, it is the files' own order. */
struct order {
    bool is_shuffled;
    uint64_t key;
};

struct order order_of_epoch(const JobSpec *job, int64_t epoch);

/* Blames `key`, or keys within it, for whatever is wrong. */
void dataset_open(struct dataset *dataset, SourceSpec *const *specs, size_t count, const char *key,
                  const NormalizeSpec *normalize, const struct source_request *request);
void dataset_close(struct dataset *dataset);

/* Fills host memory with a row for each position. */
void dataset_gather(const struct dataset *dataset, struct order order, struct range positions, float *inputs,
                    void *targets);
