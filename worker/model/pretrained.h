/* `model.weights`: stored tensors, matched to the model's, and what was stored with them. */
#pragma once

#include "base/numbers.h"
#include "worker/checkpoint/model_folder.h"
#include "worker/model/model.h"

/* Keys in the metadata of weights that troupe writes, so that they serve without the files beside them. */
#define METADATA_SCHEMA "troupe_table"
#define METADATA_CONFIG "troupe_config"

/* A zeroed one is closed. */
struct pretrained {
    struct model_folder folder;
    const struct stored_tensor **stored; /* by the model's tensor */
};

/* Reports problems at model.weights. With `scan` it reads every value. */
void pretrained_open(struct pretrained *weights, const char *path, const struct model *model, bool scan,
                     struct diagnostics *diagnostics);
void pretrained_close(struct pretrained *weights);

/* Reads the schema that is in the weights, or with `may_be_beside` in a file beside them, where version 1 has
 * it. Leaves it empty if there is none. */
enum status pretrained_read_schema(const struct pretrained *weights, bool may_be_beside, size_t outputs,
                                   struct schema *out, struct error *err);

void pretrained_read(const struct pretrained *weights, size_t tensor, struct range elements, float *out);
