/* A list of sources, assigned to lanes, read in an epoch's order and normalised. Lane r of L has the sources
 * r, r + L and so on, one after another. */
#pragma once

#include "base/numbers.h"
#include "worker/data/source.h"

#include <stdint.h>

/* A zeroed one is empty. */
struct dataset {
    size_t samples;
    struct sample_format format;
    float mean, std;
    struct range *lanes; /* each lane's samples, numbered through all lanes */
    size_t lane_count;
    struct source **sources; /* lane by lane */
    size_t *ends;            /* where each source's samples end, numbered likewise */
    size_t source_count;
};

/* Maps a position in an epoch to a sample of one lane. */
struct order {
    struct range lane;
    bool is_shuffled;
    uint64_t key;
};

/* The sample at a position, numbered through all lanes. */
size_t order_sample(struct order order, size_t position);

struct order order_of_epoch(const struct dataset *dataset, size_t lane, const JobSpec *job, int64_t epoch);

/* Reports whatever is wrong to the request's diagnostics, at `key` or at keys within it. */
void dataset_open(struct dataset *dataset, SourceSpec *const *specs, size_t count, size_t lanes,
                  const char *key, const NormalizeSpec *normalize, const struct source_request *given);

void dataset_close(struct dataset *dataset);

uint64_t dataset_digest(const struct dataset *dataset, enum digest_part part);

/* Fills host memory with a row for each position. */
enum status dataset_gather(const struct dataset *dataset, struct order order, struct range positions,
                           float *inputs, void *targets, struct error *err);
