/* What callbacks ask for: a metric, a stop, a checkpoint or a learning rate. Each worker keeps its own
 * requests until all have seen everyone's. */
#pragma once

#include "base/error.h"
#include "base/text.h"

#include <stddef.h>
#include <stdint.h>

enum { REQUEST_MAX_NAME_BYTES = 4096 };

struct request {
    enum request_kind { REQUEST_METRIC = 1, REQUEST_STOP, REQUEST_CHECKPOINT, REQUEST_RATE } kind;
    uint32_t rank;
    uint64_t call; /* of the hook that made it; all workers number them alike */
    int64_t step;
    double value;
    char *name; /* a metric's, or else empty */
};

/* It owns the names. A zeroed one is empty. */
struct requests {
    struct request *items; /* in the order of their calls */
    size_t count;
};

/* For the workers of one job. What is unpacked lies in `packed`, and is not to be freed. */
void requests_pack(const struct requests *requests, struct text *out);
struct requests requests_unpack(struct text *packed, size_t count, uint32_t rank);

/* Appends the requests of all workers to `out`, and uses their lists up. The nth metric of one call and name
 * becomes one request, with the mean of the workers that have it. */
void requests_merge(struct requests *by_rank, size_t world_size, struct requests *out);

size_t requests_count(const struct requests *requests, enum request_kind kind);

/* Sets *rate to the last request that sets one, or NULL. Fails if one call set two. */
enum status requests_find_rate(const struct requests *all, const struct request **rate, struct error *err);

/* Keeps those of the calls after `after`, up to `until`. */
void requests_keep(struct requests *requests, uint64_t after, uint64_t until);

void requests_free(struct requests *requests);
