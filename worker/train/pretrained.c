#include "worker/train/pretrained.h"

#include "base/memory.h"
#include "rpc/job/outputs.h"

#include <fnmatch.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static bool has_shape_for(const struct stored_tensor *stored, const struct tensor *tensor)
{
    bool fits = stored->rank == tensor->rank;
    for (size_t i = 0; fits && i < tensor->rank; i++)
        fits = stored->shape[i] == tensor->shape[i] ||
               (i == 0 && tensor->is_croppable && stored->shape[i] > tensor->shape[i]);
    return fits;
}

static enum status check_stored(const struct tensor *tensor, const struct stored_tensor *stored,
                                const struct stored_tensor *twin, bool scan, struct error *err)
{
    if (!has_shape_for(stored, tensor))
        return error_set(err, STATUS_INVALID, "has the shape %s, but the model needs %s",
                         phrase_shape(stored->shape, stored->rank).string,
                         phrase_shape(tensor->shape, tensor->rank).string);
    if (stored->element.kind != ELEMENT_FLOAT && stored->element.kind != ELEMENT_BFLOAT)
        return error_set(err, STATUS_INVALID, "holds whole numbers; weights are F32, F16, BF16 or F64");
    if (scan && elements_find_unusable(stored->element, stored->data, stored->count) < stored->count)
        return error_set(err, STATUS_INVALID, "holds NaN or an infinite value");

    for (size_t i = 0; scan && twin && i < tensor->count; i++)
        if (element_read(stored->element, stored->data + i * stored->element.size) !=
            element_read(twin->element, twin->data + i * twin->element.size))
            return error_set(err, STATUS_INVALID, "differs from '%s', and the model has one tensor for both",
                             twin->name);
    return STATUS_OK;
}

struct matching {
    struct pretrained *weights;
    bool scan, *is_wanted; /* by stored tensor */
    struct faults *faults;
    size_t fault_count;
};

/* A file of another model has hundreds of faults. */
static void blame(struct matching *matching, const char *tensor, const char *what)
{
    enum { MOST_FAULTS = 8 };
    if (++matching->fault_count <= MOST_FAULTS)
        faults_add(matching->faults, "model.weights", "%s: tensor %s %s%s", matching->weights->path,
                   phrase_quoted(tensor).string, what,
                   matching->fault_count == MOST_FAULTS ? "; any further faults are left out" : "");
}

static const struct stored_tensor *match(struct matching *matching, const struct tensor *tensor)
{
    const struct safetensors *file = &matching->weights->file;
    const struct stored_tensor *found = NULL;
    struct error err;
    bool is_there = false;
    for (size_t i = 0; i <= tensor->aliases.count; i++) {
        const struct stored_tensor *stored =
            safetensors_find(file, i ? tensor->aliases.items[i - 1] : tensor->name);
        if (!stored)
            continue;

        is_there = matching->is_wanted[stored - file->tensors] = true;
        if (check_stored(tensor, stored, found, matching->scan, &err) != STATUS_OK)
            blame(matching, stored->name, err.message);
        else
            found = stored;
    }

    if (!is_there) {
        error_format(&err, "is missing; the model needs the shape %s",
                     phrase_shape(tensor->shape, tensor->rank).string);
        blame(matching, tensor->name, err.message);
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

/* No shape shows how many heads a transformer has, but its configuration does. */
static void warn_of_contradictions(const struct pretrained *weights, const struct model_file *file)
{
    char *path = pretrained_sibling(weights, file->name);
    json_t *ours = json_loads(file->text, 0, NULL), *theirs = json_load_file(path, 0, NULL);
    for (void *at = json_object_iter(ours); at; at = json_object_iter_next(ours, at)) {
        const json_t *here = json_object_iter_value(at),
                     *there = json_object_get(theirs, json_object_iter_key(at));
        if (json_is_integer(here) && json_is_integer(there) && !json_equal(here, there))
            fprintf(stderr, "warning: model.weights: %s has %s %lld, and this model has %lld\n", path,
                    json_object_iter_key(at), json_integer_value(there), json_integer_value(here));
    }
    json_decref(ours);
    json_decref(theirs);
    free(path);
}

void pretrained_open(struct pretrained *weights, const char *path, const struct model *model, bool scan,
                     struct faults *faults)
{
    struct error err;
    weights->path = folder_holds(path, OUTPUT_MODEL) ? path_join(path, OUTPUT_MODEL) : string_copy(path);
    if (safetensors_open(weights->path, &weights->file, &err) != STATUS_OK) {
        faults_add(faults, "model.weights", "%s", err.message);
        return;
    }

    struct matching matching = {weights, scan, memory_new(weights->file.count, sizeof(bool)), faults, 0};
    weights->stored = memory_new(model->tensor_count, sizeof(struct stored_tensor *));
    for (size_t i = 0; i < model->tensor_count; i++)
        weights->stored[i] = match(&matching, &model->tensors[i]);
    for (size_t i = 0; i < weights->file.count; i++)
        if (!matching.is_wanted[i] && !is_ignored(model, weights->file.tensors[i].name))
            blame(&matching, weights->file.tensors[i].name, "is not one of the model's");
    free(matching.is_wanted);

    for (size_t i = 0; scan && i < model->file_count; i++)
        warn_of_contradictions(weights, &model->files[i]);
}

void pretrained_close(struct pretrained *weights)
{
    safetensors_close(&weights->file);
    free(weights->stored);
    free(weights->path);
    *weights = (struct pretrained){0};
}

char *pretrained_sibling(const struct pretrained *weights, const char *name)
{
    char *folder = path_folder(weights->path), *path = path_join(folder, name);
    free(folder);
    return path;
}

void pretrained_read(const struct pretrained *weights, size_t tensor, struct range elements, float *out)
{
    const struct stored_tensor *stored = weights->stored[tensor];
    elements_read(stored->element, stored->data + elements.first * stored->element.size, elements.count, out);
}

void pretrained_forget_pages(const struct pretrained *weights)
{
    if (weights->file.owned.bytes)
        madvise((void *)weights->file.owned.bytes, weights->file.owned.size, MADV_DONTNEED);
}
