#include "worker/checkpoint/model_folder.h"

#include "base/memory.h"
#include "rpc/job/outputs.h"
#include "rpc/job/weights_files.h"

#include <stdlib.h>

const struct stored_tensor *model_folder_find(const struct model_folder *folder, const char *name)
{
    const struct stored_tensor *found = NULL;
    for (size_t i = 0; !found && i < folder->shard_count; i++)
        found = safetensors_find(&folder->shards[i], name);
    return found;
}

const char *model_folder_metadata(const struct model_folder *folder, const char *key)
{
    const char *value = NULL;
    for (size_t i = 0; !value && i < folder->shard_count; i++)
        value = safetensors_metadata(&folder->shards[i], key);
    return value;
}

char *model_folder_sibling(const struct model_folder *folder, const char *name)
{
    char *parent = path_folder(folder->path), *path = path_join(parent, name);
    free(parent);
    return path;
}

static enum status add_shard(struct model_folder *folder, const char *path, struct error *err)
{
    struct safetensors shard;
    enum status status = safetensors_open(path, &shard, err);
    if (status != STATUS_OK)
        return status;

    for (size_t i = 0; status == STATUS_OK && i < shard.count; i++)
        if (model_folder_find(folder, shard.tensors[i].name))
            status = error_set(err, STATUS_INVALID, "%s: tensor %s is in another shard too", path,
                               format_quoted(shard.tensors[i].name).string);
    *APPEND(folder->shards, folder->shard_count) = shard;
    return status;
}

static enum status add_listed_shards(struct model_folder *folder, struct error *err)
{
    struct strings names = {0};
    enum status status = weights_list_shards(folder->path, &names, err);
    for (size_t i = 0; status == STATUS_OK && i < names.count; i++) {
        char *path = model_folder_sibling(folder, names.items[i]);
        status = add_shard(folder, path, err);
        free(path);
    }
    strings_free(&names);
    return status;
}

/* transformers would add an adapter to the weights. */
static enum status find_in_folder(const char *path, char **out, struct error *err)
{
    const char *name = folder_holds(path, OUTPUT_MODEL) ? OUTPUT_MODEL : WEIGHTS_INDEX;
    *out = path_join(path, name);
    if (folder_holds(path, "adapter_config.json"))
        return error_set(err, STATUS_INVALID,
                         "%s has an adapter_config.json; merge the adapter into the model, and save that",
                         path);
    if (path_exists(*out))
        return STATUS_OK;
    return error_set(err, STATUS_INVALID,
                     "%s is a folder with neither " OUTPUT_MODEL " nor " WEIGHTS_INDEX "%s", path,
                     folder_count(path, "*.@(bin|pt|pth|ckpt|h5|msgpack)") > 0
                         ? "; load its weights where they were made, and save them as safetensors"
                         : "; name the file of weights, or their index");
}

enum status model_folder_open(struct model_folder *folder, const char *path, struct error *err)
{
    *folder = (struct model_folder){0};
    enum status status = STATUS_OK;
    if (path_is_folder(path))
        status = find_in_folder(path, &folder->path, err);
    else
        folder->path = string_copy(path);
    if (status != STATUS_OK)
        return status;
    return weights_is_index(folder->path) ? add_listed_shards(folder, err)
                                          : add_shard(folder, folder->path, err);
}

void model_folder_close(struct model_folder *folder)
{
    for (size_t i = 0; i < folder->shard_count; i++)
        safetensors_close(&folder->shards[i]);
    free(folder->shards);
    free(folder->path);
    *folder = (struct model_folder){0};
}
