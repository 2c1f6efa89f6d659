/* The files that belong with a file of weights, which both a worker and `submit` must find. */
#pragma once

#include "base/error.h"
#include "base/string_list.h"

#define WEIGHTS_INDEX "model.safetensors.index.json"

bool weights_is_index(const char *path);

/* The names of the files that an index lists, each once. They lie beside it. The error names the index. */
enum status weights_list_shards(const char *index, struct strings *out, struct error *err);

/* The names of the files beside a file of weights, or an index, that are read with it. */
void weights_list_sidecars(const char *path, struct strings *out);
