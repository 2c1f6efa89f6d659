/* The JSON files that a model declares, such as transformers' config.json, against those that came with its
 * weights. No shape shows how many heads a transformer has, or which activation. */
#pragma once

#include "worker/checkpoint/model_folder.h"
#include "worker/model/model.h"

/* Reports at model.weights each field that the model contradicts. The fields that it says nothing of, and the
 * ids of special tokens, go into the model's own files. */
void model_config_adopt(struct model *model, const struct model_folder *weights,
                        struct diagnostics *diagnostics);
