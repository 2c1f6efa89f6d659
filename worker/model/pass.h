/* Runs the model on one micro-batch, and serves the calls of <troupe/model.h> meanwhile. Training
 * thread only. */
#pragma once

#include "base/memory.h"
#include "plugins/loader/call_result.h"
#include "worker/data/assignment.h"
#include "worker/device/fused.h"
#include "worker/model/workload.h"
#include "worker/zero/exchange.h"
#include "worker/zero/gathered_blocks.h"

struct pass {
    troupe_pass handle;
    troupe_pass_api api;

    /* For the caller to set, before pass_open. */
    const struct workload *workload;
    const struct layout *layout; /* of the parameters */
    uint32_t precision;
    size_t micro_batch_size; /* the most that it is given */
    struct device *device;
    const struct fused_ops *fused; /* the device's, once they are started, or NULL for the plain kernels */
    struct gradients *gradients;   /* NULL if it only runs forward */
    void *parameters;              /* NULL if they are gathered, as `blocks` */
    struct gathered_blocks *blocks;

    struct pending_gather gather; /* for the caller to start; a pass waits for each tensor as it needs it */

    /* Device memory. */
    struct device_arena arena;
    void **buffers;
    float *batch; /* the inputs, then the targets */
    struct score *score;

    /* What `batch` holds. */
    const struct dataset *dataset;
    struct order order;
    struct range positions;
    size_t length;      /* of a sample, in rows */
    bool is_unreadable; /* the samples could not be read, for this reason */
    struct error read_error;

    float loss_scale, row_weight;
    troupe_matrix outputs; /* that the model gave its loss. With no `score`, they are left as they were. */
    bool in_backward, has_loss;
    size_t block; /* of the model: the one that it is in, or 0 */
    struct call_result call_result;
};

enum status pass_open(struct pass *pass, struct error *err);

/* Accepts a zeroed one. */
void pass_close(struct pass *pass);

/* The bytes that loading a full micro-batch uploads. */
size_t pass_upload_bytes(const struct pass *pass);

/* Before the first pass of a step or a validation, since the weights may have changed. */
void pass_forget_parameters(struct pass *pass);

/* Does nothing if those samples are loaded, so it can be called early, to prefetch them. */
void pass_load(struct pass *pass, const struct dataset *dataset, struct order order, struct range positions);

/* Runs the samples that have been loaded, and adds to the micro-batch's one of `scores`. With no `scores` it
 * only computes `outputs`. */
enum status pass_forward(struct pass *pass, const struct micro_batch *micro_batch, struct score *scores,
                         struct error *err);
enum status pass_backward(struct pass *pass, struct error *err);

/* In place of those, on a worker that has no samples for a pass that others make: gives them its part of the
 * parameters. */
enum status pass_skip(struct pass *pass, bool has_backward, struct error *err);

/* Computes `outputs` for one sequence, which may be shorter than a sample. */
enum status pass_continue(struct pass *pass, const int32_t *tokens, size_t count, struct error *err);

/* A parameter or a gradient has the number of its block in its flags, from this bit on. */
enum { MATRIX_BLOCK_SHIFT = 16 };

static inline struct pass *pass_of(troupe_pass *handle)
{
    return CONTAINER_OF(handle, struct pass, handle);
}

/* Of each buffer: the micro-batch's samples, or its tokens. */
static inline size_t pass_rows(const struct pass *pass)
{
    return pass->positions.count * pass->length;
}

/* Of the narrow buffers. */
static inline uint32_t pass_narrow_type(const struct pass *pass)
{
    return pass->fused ? pass->precision : TROUPE_FLOAT32;
}

/* kernels.c and layers.c: each fills in its calls. */
void kernels_offer(troupe_pass_api *api);
void layers_offer(troupe_pass_api *api);
