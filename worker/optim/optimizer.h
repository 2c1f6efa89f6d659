/* SGD, Adam and AdamW over the parts of tensors that one worker owns. Training thread only. */
#pragma once

#include "rpc/proto/job.pb-c.h"
#include "worker/device/device.h"

struct optimizer;

/* Part of one tensor, in device memory that outlives the optimizer. */
struct owned_part {
    size_t tensor;
    const char *name; /* the tensor's */
    float *parameters;
    const float *gradient;
    size_t count;
};

/* How many floats of state it keeps for each parameter. */
size_t optimizer_moments(const OptimizerSpec *spec);

/* Borrows `job`. On success the caller owns *out. */
enum status optimizer_create(const JobSpec *job, struct device *device, const struct owned_part *parts,
                             size_t count, struct optimizer **out, struct error *err);

/* Accepts NULL. */
void optimizer_destroy(struct optimizer *optimizer);

/* Clips by `norm`, that of the whole gradient, and updates. A tensor whose entry in `users` is 0 is
 * skipped, with its decay and its count of steps. */
void optimizer_step(struct optimizer *optimizer, double rate, double norm, const double *users);
