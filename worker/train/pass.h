/* Runs the model on one micro-batch, and serves the calls of <troupe/model.h> meanwhile. Training
 * thread only. */
#pragma once

#include "plugins/loader/verdict.h"
#include "worker/train/deal.h"
#include "worker/train/gradients.h"

struct pass {
    troupe_pass handle;
    const struct plan *plan;
    struct device *device;
    struct gradients *gradients;

    /* Device memory. */
    struct pool pool;
    float *parameters, **buffers;
    float *batch; /* the inputs, then the targets */
    struct score *score;

    /* What `batch` holds. */
    const struct dataset *dataset;
    struct order order;
    struct range positions;

    float sample_weight;
    bool in_backward, has_loss;
    struct verdict verdict;
};

/* The caller has set `plan`, `device`, `gradients` and `parameters`. */
enum status pass_open(struct pass *pass, struct error *err);

/* Accepts a zeroed one. */
void pass_close(struct pass *pass);

/* The bytes that loading a full micro-batch uploads. */
size_t pass_upload_bytes(const struct plan *plan);

/* Does nothing if those samples are loaded, so it can be called early, to prefetch them. */
void pass_load(struct pass *pass, const struct dataset *dataset, struct order order, struct range positions);

/* Adds to the stint's one of `scores`. Its samples have been loaded. */
enum status pass_forward(struct pass *pass, const struct stint *stint, struct score *scores,
                         struct error *err);
enum status pass_backward(struct pass *pass, struct error *err);
