#include "rpc/job/weights_files.h"

#include "base/file.h"
#include "base/memory.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/json.h"

#include <fnmatch.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

bool weights_is_index(const char *path)
{
    return fnmatch("*.index*.json", path, 0) == 0;
}

static enum status list_shards(json_t *places, struct strings *out, struct error *err)
{
    for (void *at = json_object_iter(places); at; at = json_object_iter_next(places, at)) {
        const char *name = json_string_value(json_object_iter_value(at));
        if (!name || !path_is_confined(name))
            return error_set(err, STATUS_INVALID, "tensor %s is not given a file in its folder",
                             format_quoted(json_object_iter_key(at)).string);
        if (!strings_have(out, name))
            strings_add(out, string_copy(name));
    }
    return out->count > 0 ? STATUS_OK : error_set(err, STATUS_INVALID, "has no weight_map");
}

enum status weights_list_shards(const char *index, struct strings *out, struct error *err)
{
    json_t *root;
    enum status status = json_read_file(index, &root, err);
    if (status != STATUS_OK)
        return status;

    status = list_shards(json_object_get(root, "weight_map"), out, err);
    json_decref(root);
    return status == STATUS_OK ? status : error_wrap(err, status, "%s", index);
}

/* A project may have a config.json that is about something else, and that is not for others to see. */
static bool has_model_config(const char *folder)
{
    char *path = path_join(folder, OUTPUT_CONFIG);
    json_t *root;
    bool is_of_a_model = json_read_file(path, &root, &(struct error){0}) == STATUS_OK &&
                         (json_object_get(root, "model_type") || json_object_get(root, "n_head"));
    json_decref(root);
    free(path);
    return is_of_a_model;
}

void weights_list_sidecars(const char *path, struct strings *out)
{
    char *folder = path_folder(path);
    if (weights_is_index(path))
        weights_list_shards(path, out, &(struct error){0}); /* which has been checked */
    if (folder_holds(folder, OUTPUT_SCHEMA))
        strings_add(out, string_copy(OUTPUT_SCHEMA));
    if (has_model_config(folder))
        strings_add(out, string_copy(OUTPUT_CONFIG));
    if (folder_holds(folder, OUTPUT_GENERATION_CONFIG))
        strings_add(out, string_copy(OUTPUT_GENERATION_CONFIG));
    free(folder);
}
