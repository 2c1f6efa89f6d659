/* SGD, Adam and AdamW, over whatever parts of tensors a worker holds. It keeps no state of the training's.
 * Training thread only. */
#pragma once

#include "rpc/proto/job.pb-c.h"
#include "worker/device/device.h"

struct optimizer_part {
    size_t tensor;
    bool decays;
    struct update_span span; /* its memory and count */
};

/* Zeroed but for the first four, it has no parts. */
struct optimizer {
    const JobSpec *job;
    struct device *device;
    uint32_t precision; /* of the parameters */
    bool others_read;   /* as in update_rule */
    struct optimizer_part *parts;
    struct update_span *spans; /* those of one step */
    size_t count;
};

/* One step, as all workers see it. */
struct update {
    double rate, norm;    /* `norm` is that of the whole gradient, which it clips by */
    double loss_scale;    /* that the gradient, but not its norm, has been multiplied by */
    const double *users;  /* by tensor; one that has none is skipped, with its decay */
    const int64_t *steps; /* by tensor: its updates, this one included */
};

/* How many floats of state it needs for each parameter. */
size_t optimizer_moments(const OptimizerSpec *spec);

/* `span` gives device memory that outlives the optimizer. */
void optimizer_add(struct optimizer *optimizer, size_t tensor, const char *name, struct update_span span);

void optimizer_step(struct optimizer *optimizer, const struct update *update);
void optimizer_free(struct optimizer *optimizer);
