/* The device seam: memory, and the kernels that models and optimizers call.
 *
 * Work is queued in order and may finish later; only `download` waits. Device memory is never touched
 * from host code. Shapes are checked before they get here. Training thread only. */
#pragma once

#include "base/error.h"
#include "base/text.h"
#include "worker/device/update.h"

#include <troupe/matrix.h>

#include <stdbool.h>
#include <stddef.h>

struct device {
    const struct device_ops *ops;
    char name[32]; /* as "cpu" */
};

struct device_settings {
    int threads;      /* this worker's */
    int node_threads; /* all of the job's on this node */
};

/* What a loss kernel adds to, in device memory. */
struct score {
    double loss;    /* summed over samples */
    double correct; /* samples */
};

struct loss {
    troupe_matrix gradient, outputs, targets;
    float sample_weight; /* the gradient is that of each sample's loss times this */
    struct score *score;
};

struct device_ops {
    const char *name;
    enum status (*open)(const struct device_settings *settings, struct device **out, struct error *err);
    void (*close)(struct device *device);

    /* Lines for `troupe doctor`. Fails, with the reason, if no such device can be opened here. */
    enum status (*describe)(struct text *out, struct error *err);

    /* Zeroed, and freed when the device is closed. */
    enum status (*allocate)(struct device *device, size_t bytes, void **out, struct error *err);
    size_t (*peak_memory)(struct device *device);

    /* Fill the host memory that each `stage` returns, then `upload` sends all of it on its way. */
    void *(*stage)(struct device *device, void *destination, size_t bytes);
    void (*upload)(struct device *device);

    /* Waits for all queued work, and reports its failure. */
    enum status (*download)(struct device *device, void *host, const void *source, size_t bytes,
                            struct error *err);

    void (*zero)(struct device *device, void *memory, size_t bytes);

    /* destination = source, or += with `accumulate`. */
    void (*copy)(struct device *device, float *destination, const float *source, size_t count,
                 bool accumulate);

    /* *total += the sum of squares. */
    void (*add_squares)(struct device *device, double *total, const float *values, size_t count);

    /* Scales, clips and applies the gradient in one pass. */
    void (*update)(struct device *device, const struct update_rule *rule, const struct update_span *spans,
                   size_t count);

    /* As in <troupe/model.h>. */
    void (*matmul)(struct device *device, troupe_matrix c, troupe_matrix a, troupe_matrix b);
    void (*add_bias)(struct device *device, troupe_matrix x, troupe_matrix bias, bool relu);
    void (*relu_backward)(struct device *device, troupe_matrix gradient, troupe_matrix output);
    void (*sum_rows)(struct device *device, troupe_matrix sum, troupe_matrix x);
    void (*cross_entropy)(struct device *device, const struct loss *loss);
    void (*squared_error)(struct device *device, const struct loss *loss);
};

/* This build's devices, NULL last. */
extern const struct device_ops *const devices[];

/* `name` may be "auto". A refusal says what is available. */
enum status device_find(const char *name, const struct device_ops **out, struct error *err);
