/* The norm of each tensor's gradient, taken where the gradient lies. Training thread only. */
#pragma once

#include "worker/elastic/replica.h"

/* A zeroed one is empty. */
struct gradient_norms {
    struct device_arena arena;
    double *on_device, *sums; /* a few for each tensor, which add up to its squared norm */
    size_t per_tensor, count;
    bool are_known; /* the sums are over all workers */
};

/* Fills `sums` with this worker's. It waits for the device. */
enum status gradient_norms_measure(struct gradient_norms *norms, const struct replica *replica,
                                   struct error *err);

/* Of those tensors together, once they are known. */
double gradient_norms_of(const struct gradient_norms *norms, struct range tensors);

void gradient_norms_free(struct gradient_norms *norms);
