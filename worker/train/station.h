/* One worker's place in one group: all that depends on its rank or on the number of workers. Training thread
 * only. */
#pragma once

#include "worker/optim/optimizer.h"
#include "worker/train/pass.h"
#include "worker/train/vote.h"

/* What a worker keeps of one shard, in device memory. The gradient of its own is NULL here: it lies where the
 * sum arrives. So are its weights, if the parameters are floats and can serve. */
struct holding {
    size_t shard;
    float *arrays[STATE_ARRAY_COUNT], *gradient;
};

struct station {
    uint64_t generation;
    size_t rank;
    struct plan plan;
    struct device *device;
    struct collective *group;
    uint32_t *nodes; /* that the plan was made for */
    bool is_whole;   /* its holdings are those of the course's step */

    void *parameters; /* flat, in device memory, in the plan's precision */
    struct gradients *gradients;
    struct pool pool;
    struct holding *holdings;
    size_t holding_count, array_count;
    struct optimizer optimizer;
    struct vote vote;
    struct pass pass;
    struct deal deal;
};

/* All workers open together, once the first six fields are set. The station owns the plan, the group and the
 * nodes. */
enum status station_open(struct station *station, struct error *err);

/* Accepts NULL, and one that is half open. */
void station_destroy(struct station *station);

/* Where an element of a shard that it holds lies. The rest of the tensor's part in that shard follows it. */
float *station_at(const struct station *station, size_t shard, enum state_array array, size_t tensor,
                  size_t element);

/* Each owner sends its summed gradient to its mirrors: two sums in different orders would drift apart. */
enum status station_feed_mirrors(struct station *station, struct error *err);

/* Makes every worker's parameters those of the shards. */
enum status station_gather(struct station *station, struct error *err);

/* Downloads part of a parameter, as passes see it. */
enum status station_read(const struct station *station, size_t tensor, struct range elements, float *out,
                         struct error *err);
