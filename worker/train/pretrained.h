/* `model.weights`: a file of tensors, matched to the model's. */
#pragma once

#include "base/numbers.h"
#include "worker/checkpoint/safetensors.h"
#include "worker/train/model.h"

/* A zeroed one is closed. */
struct pretrained {
    char *path;
    struct safetensors file;
    const struct stored_tensor **stored; /* by the model's tensor */
};

/* `path` may be a folder that holds model.safetensors. Blames model.weights. With `scan` it reads every
 * value, and warns of a file beside the weights that contradicts one that the model declares. */
void pretrained_open(struct pretrained *weights, const char *path, const struct model *model, bool scan,
                     struct faults *faults);
void pretrained_close(struct pretrained *weights);

/* The path of a file in the weights' folder, which the caller frees. */
char *pretrained_sibling(const struct pretrained *weights, const char *name);

void pretrained_read(const struct pretrained *weights, size_t tensor, struct range elements, float *out);

/* The file's pages need not stay resident once they have been read. */
void pretrained_forget_pages(const struct pretrained *weights);
