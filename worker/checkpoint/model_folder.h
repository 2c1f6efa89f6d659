/* Stored weights as transformers saves them: one safetensors file, or several shards and an index that lists
 * them, with other files beside. */
#pragma once

#include "worker/checkpoint/safetensors.h"

/* A zeroed one is closed. */
struct model_folder {
    char *path; /* of the one file, or of the index */
    struct safetensors *shards;
    size_t shard_count;
};

/* `path` is the folder, the one file or the index. Errors name a path. The caller calls model_folder_close,
 * even after a failure. */
enum status model_folder_open(struct model_folder *folder, const char *path, struct error *err);
void model_folder_close(struct model_folder *folder);

/* Each is NULL if no shard has it. */
const struct stored_tensor *model_folder_find(const struct model_folder *folder, const char *name);
const char *model_folder_metadata(const struct model_folder *folder, const char *key);

/* The path of a file beside the weights, which the caller frees. */
char *model_folder_sibling(const struct model_folder *folder, const char *name);
