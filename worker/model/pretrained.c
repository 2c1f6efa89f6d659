#include "worker/model/pretrained.h"

#include "base/memory.h"
#include "base/string_map.h"
#include "rpc/job/outputs.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

/* So that a model of any size can be read. */
static void forget_pages(const struct pretrained *weights)
{
    for (size_t i = 0; i < weights->folder.shard_count; i++)
        file_forget_pages(weights->folder.shards[i].owned);
}

static bool has_shape_for(const struct stored_tensor *stored, const struct tensor *tensor)
{
    bool fits = stored->rank == tensor->rank;
    for (size_t i = 0; fits && i < tensor->rank; i++)
        fits = stored->shape[i] == tensor->shape[i] ||
               (i == 0 && tensor->is_croppable && stored->shape[i] > tensor->shape[i]);
    return fits;
}

static bool are_equal(const struct stored_tensor *a, const struct stored_tensor *b, size_t count)
{
    if (a->element.kind == b->element.kind && a->element.size == b->element.size &&
        memcmp(a->data, b->data, count * a->element.size) == 0)
        return true;
    for (size_t i = 0; i < count; i++)
        if (element_read(a->element, a->data + i * a->element.size) !=
            element_read(b->element, b->data + i * b->element.size))
            return false;
    return true;
}

static enum status check_stored(const struct tensor *tensor, const struct stored_tensor *stored,
                                const struct stored_tensor *twin, bool scan, struct error *err)
{
    if (!has_shape_for(stored, tensor))
        return error_set(err, STATUS_INVALID, "has the shape %s, but the model needs %s",
                         format_shape(stored->shape, stored->rank).string,
                         format_shape(tensor->shape, tensor->rank).string);
    if (stored->element.kind != ELEMENT_FLOAT && stored->element.kind != ELEMENT_BFLOAT)
        return error_set(err, STATUS_INVALID, "holds whole numbers; weights are F32, F16, BF16 or F64");
    if (scan && elements_find_unusable(stored->element, stored->data, stored->count) < stored->count)
        return error_set(err, STATUS_INVALID, "holds NaN or an infinite value");
    if (twin && !are_equal(stored, twin, tensor->count))
        return error_set(err, STATUS_INVALID, "differs from '%s', and the model has one tensor for both",
                         twin->name);
    return STATUS_OK;
}

struct matching {
    struct pretrained *weights;
    bool scan;
    struct string_map wanted; /* the names of those that are the model's */
    struct diagnostics *diagnostics;
    size_t fault_count;
};

/* A file of another model has hundreds of faults. */
static void report(struct matching *matching, const char *tensor, const char *what)
{
    enum { MAX_DIAGNOSTICS = 8 };
    if (++matching->fault_count <= MAX_DIAGNOSTICS)
        diagnostics_add(matching->diagnostics, "model.weights", "%s: tensor %s %s%s",
                        matching->weights->folder.path, format_quoted(tensor).string, what,
                        matching->fault_count == MAX_DIAGNOSTICS ? "; any further faults are left out" : "");
}

static const struct stored_tensor *match(struct matching *matching, const struct tensor *tensor)
{
    const struct stored_tensor *found = NULL;
    struct error err;
    bool is_there = false;
    for (size_t i = 0; i <= tensor->aliases.count; i++) {
        const struct stored_tensor *stored =
            model_folder_find(&matching->weights->folder, i ? tensor->aliases.items[i - 1] : tensor->name);
        if (!stored)
            continue;

        is_there = true;
        string_map_put(&matching->wanted, stored->name)->value = matching;
        if (check_stored(tensor, stored, found, matching->scan, &err) != STATUS_OK)
            report(matching, stored->name, err.message);
        else
            found = stored;
        forget_pages(matching->weights);
    }

    if (!is_there) {
        error_format(&err, "is missing; the model needs the shape %s",
                     format_shape(tensor->shape, tensor->rank).string);
        report(matching, tensor->name, err.message);
    }
    return found;
}

static bool is_ignored(const struct model *model, const char *name)
{
    for (size_t i = 0; i < model->ignored.count; i++)
        if (fnmatch(model->ignored.items[i], name, 0) == 0)
            return true;
    return false;
}

static void report_unknown_tensors(struct matching *matching, const struct safetensors *file,
                                   const struct model *model)
{
    for (size_t i = 0; i < file->count; i++)
        if (!string_map_get(&matching->wanted, file->tensors[i].name) &&
            !is_ignored(model, file->tensors[i].name))
            report(matching, file->tensors[i].name, "is not one of the model's");
}

void pretrained_open(struct pretrained *weights, const char *path, const struct model *model, bool scan,
                     struct diagnostics *diagnostics)
{
    struct error err;
    if (model_folder_open(&weights->folder, path, &err) != STATUS_OK) {
        diagnostics_add(diagnostics, "model.weights", "%s", err.message);
        return;
    }

    struct matching matching = {weights, scan, .diagnostics = diagnostics};
    weights->stored = memory_new(model->tensor_count, sizeof(struct stored_tensor *));
    for (size_t i = 0; i < model->tensor_count; i++)
        weights->stored[i] = match(&matching, &model->tensors[i]);
    for (size_t i = 0; i < weights->folder.shard_count; i++)
        report_unknown_tensors(&matching, &weights->folder.shards[i], model);
    string_map_free(&matching.wanted, NULL);
}

void pretrained_close(struct pretrained *weights)
{
    model_folder_close(&weights->folder);
    free(weights->stored);
    *weights = (struct pretrained){0};
}

enum status pretrained_read_schema(const struct pretrained *weights, bool may_be_beside, size_t outputs,
                                   struct schema *out, struct error *err)
{
    const char *json = model_folder_metadata(&weights->folder, METADATA_SCHEMA);
    if (json) {
        struct mapping text = {(const unsigned char *)json, strlen(json)};
        enum status status = schema_from_json(out, text, outputs, err);
        return status == STATUS_OK
                   ? status
                   : error_wrap(err, status, "%s: its " METADATA_SCHEMA, weights->folder.path);
    }

    char *path = model_folder_sibling(&weights->folder, OUTPUT_SCHEMA);
    struct mapping file = {0};
    enum status status = may_be_beside && path_exists(path) ? file_map(path, &file, err) : STATUS_OK;
    if (file.bytes && (status = schema_from_json(out, file, outputs, err)) != STATUS_OK)
        error_prefix(err, "%s", path);
    file_unmap(&file);
    free(path);
    return status;
}

void pretrained_read(const struct pretrained *weights, size_t tensor, struct range elements, float *out)
{
    const struct stored_tensor *stored = weights->stored[tensor];
    elements_read(stored->element, stored->data + elements.first * stored->element.size, elements.count, out);
    forget_pages(weights);
}
