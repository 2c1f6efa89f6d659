#include "worker/checkpoint/safetensors.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "worker/data/format/magic.h"

#include <jansson.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define METADATA "__metadata__"

enum { LENGTH_BYTES = 8 };

static enum status parse_type(const char *name, struct element *out, struct error *err)
{
    static const struct {
        const char *name;
        struct element element;
    } types[] = {
        {"F32", {ELEMENT_FLOAT, 4, false}},
        {"F16", {ELEMENT_FLOAT, 2, false}},
        {"BF16", {ELEMENT_BFLOAT, 2, false}},
        {"F64", {ELEMENT_FLOAT, 8, false}},
        /* Only for masks and counters, which are passed over. */
        {"BOOL", {ELEMENT_UNSIGNED, 1, false}},
        {"U8", {ELEMENT_UNSIGNED, 1, false}},
        {"I32", {ELEMENT_SIGNED, 4, false}},
        {"I64", {ELEMENT_SIGNED, 8, false}},
    };
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        if (strcmp(name, types[i].name) == 0) {
            *out = types[i].element;
            return STATUS_OK;
        }
    }
    return error_set(err, STATUS_INVALID, "has the type %s; weights are F32, F16, BF16 or F64",
                     format_quoted(name).string);
}

static enum status parse_shape(const json_t *shape, struct stored_tensor *out, struct error *err)
{
    out->rank = json_array_size(shape);
    bool good = json_is_array(shape) && out->rank <= MAX_DIMENSIONS;
    for (size_t i = 0; good && i < out->rank; i++) {
        const json_t *dimension = json_array_get(shape, i);
        good = json_is_integer(dimension) && json_integer_value(dimension) >= 0;
        out->shape[i] = (size_t)json_integer_value(dimension);
    }

    if (!good || !shape_bytes(out->shape, out->rank, 1, &out->count))
        return error_set(err, STATUS_INVALID, "its shape is not a list of up to %d sizes", MAX_DIMENSIONS);
    return STATUS_OK;
}

static enum status parse_entry(json_t *entry, struct mapping data, struct stored_tensor *out,
                               struct error *err)
{
    const char *type;
    json_t *shape;
    json_int_t begin, end;
    if (json_unpack(entry, "{s:s, s:o, s:[II!]}", "dtype", &type, "shape", &shape, "data_offsets", &begin,
                    &end) != 0)
        return error_set(err, STATUS_INVALID, "needs a dtype, a shape and two data_offsets");

    enum status status = parse_type(type, &out->element, err);
    if (status == STATUS_OK)
        status = parse_shape(shape, out, err);
    if (status != STATUS_OK)
        return status;

    size_t bytes;
    if (begin < 0 || end < begin || !shape_bytes(&out->count, 1, out->element.size, &bytes) ||
        bytes != (size_t)(end - begin))
        return error_set(err, STATUS_INVALID, "its data_offsets do not fit its shape %s",
                         format_shape(out->shape, out->rank).string);
    if ((size_t)end > data.size)
        return error_set(err, STATUS_INVALID, "truncated: its data ends at byte %lld of %zu", end, data.size);
    out->data = data.bytes + begin;
    return STATUS_OK;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(((const struct stored_tensor *)a)->name, ((const struct stored_tensor *)b)->name);
}

static int compare_places(const void *a, const void *b)
{
    const struct stored_tensor *first = a, *second = b;
    if (first->data != second->data)
        return first->data < second->data ? -1 : 1;
    return (first->count > second->count) - (first->count < second->count);
}

/* The format has the tensors cover the data exactly, with no hole and no overlap. */
static enum status check_coverage(struct safetensors *file, struct mapping data, struct error *err)
{
    qsort(file->tensors, file->count, sizeof *file->tensors, compare_places);
    const unsigned char *covered = data.bytes;
    for (const struct stored_tensor *tensor = file->tensors; tensor < file->tensors + file->count; tensor++) {
        if (tensor->data != covered)
            return error_set(err, STATUS_INVALID, "tensor %s does not begin where the one before it ends",
                             format_quoted(tensor->name).string);
        covered += tensor->count * tensor->element.size;
    }
    if (covered != data.bytes + data.size)
        return error_set(err, STATUS_INVALID, "has bytes after its last tensor");
    return STATUS_OK;
}

static enum status parse_header(json_t *header, struct mapping data, struct safetensors *out,
                                struct error *err)
{
    out->metadata = json_incref(json_object_get(header, METADATA));
    const char *version = safetensors_metadata(out, WEIGHTS_FORMAT_KEY);
    if (version && strcmp(version, WEIGHTS_FORMAT_VERSION) != 0)
        return error_set(err, STATUS_INVALID,
                         "has the " WEIGHTS_FORMAT_KEY " %s, and this troupe reads up to %s",
                         format_quoted(version).string, WEIGHTS_FORMAT_VERSION);

    out->tensors = memory_new(json_object_size(header), sizeof *out->tensors);
    for (void *at = json_object_iter(header); at; at = json_object_iter_next(header, at)) {
        const char *name = json_object_iter_key(at);
        if (strcmp(name, METADATA) == 0)
            continue;

        struct stored_tensor *tensor = &out->tensors[out->count++];
        tensor->name = string_copy(name);
        enum status status = parse_entry(json_object_iter_value(at), data, tensor, err);
        if (status != STATUS_OK)
            return error_wrap(err, status, "tensor %s", format_quoted(name).string);
    }

    enum status status = check_coverage(out, data, err);
    qsort(out->tensors, out->count, sizeof *out->tensors, compare_names);
    return status;
}

enum status safetensors_parse(struct mapping file, struct safetensors *out, struct error *err)
{
    *out = (struct safetensors){0};
    if (file.size <= LENGTH_BYTES || file.bytes[LENGTH_BYTES] != '{')
        return magic_refuse(file, err) != STATUS_OK
                   ? STATUS_INVALID
                   : error_set(err, STATUS_INVALID, "not a safetensors file");

    uint64_t length;
    memcpy(&length, file.bytes, sizeof length);
    if (length > SAFETENSORS_MAX_HEADER_BYTES)
        return error_set(err, STATUS_INVALID, "its header is longer than the limit of %d bytes",
                         SAFETENSORS_MAX_HEADER_BYTES);
    if (length > file.size - LENGTH_BYTES)
        return error_set(err, STATUS_INVALID, "truncated: the file ends inside its header");

    json_error_t problem;
    json_t *header =
        json_loadb((const char *)file.bytes + LENGTH_BYTES, length, JSON_REJECT_DUPLICATES, &problem);
    if (!header)
        return error_set(err, STATUS_INVALID, "its header is not valid JSON: %s", problem.text);

    struct mapping data = {file.bytes + LENGTH_BYTES + length, file.size - LENGTH_BYTES - length};
    enum status status = parse_header(header, data, out, err);
    json_decref(header);
    if (status != STATUS_OK)
        safetensors_close(out);
    return status;
}

enum status safetensors_open(const char *path, struct safetensors *out, struct error *err)
{
    struct mapping file;
    enum status status = file_map(path, &file, err);
    if (status != STATUS_OK)
        return status;

    status = safetensors_parse(file, out, err);
    if (status != STATUS_OK) {
        file_unmap(&file);
        return error_wrap(err, status, "%s", path);
    }
    out->owned = file;
    return STATUS_OK;
}

void safetensors_close(struct safetensors *file)
{
    for (size_t i = 0; i < file->count; i++)
        free(file->tensors[i].name);
    free(file->tensors);
    json_decref(file->metadata);
    file_unmap(&file->owned);
    *file = (struct safetensors){0};
}

const char *safetensors_metadata(const struct safetensors *file, const char *key)
{
    return json_string_value(json_object_get(file->metadata, key));
}

const struct stored_tensor *safetensors_seek(const struct safetensors *file, const char *name)
{
    size_t low = 0;
    for (size_t high = file->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (strcmp(file->tensors[middle].name, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return file->tensors + low;
}

const struct stored_tensor *safetensors_find(const struct safetensors *file, const char *name)
{
    if (file->count == 0)
        return NULL;
    const struct stored_tensor *found = safetensors_seek(file, name);
    return found < file->tensors + file->count && strcmp(found->name, name) == 0 ? found : NULL;
}

void safetensors_write_entries(const struct header_entry *entries, size_t count,
                               const struct strings *metadata, struct text *out)
{
    /* transformers refuses a file whose "format" is not a framework's. */
    json_t *header =
        json_pack("{s:{s:s, s:s}}", METADATA, "format", "pt", WEIGHTS_FORMAT_KEY, WEIGHTS_FORMAT_VERSION);
    for (size_t i = 0; i + 1 < metadata->count; i += 2)
        json_object_set_new(json_object_get(header, METADATA), metadata->items[i],
                            json_string(metadata->items[i + 1]));

    json_int_t offset = 0;
    for (const struct header_entry *tensor = entries; tensor < entries + count; tensor++) {
        json_t *shape = json_array();
        for (size_t i = 0; i < tensor->rank; i++)
            json_array_append_new(shape, json_integer((json_int_t)tensor->shape[i]));

        json_int_t end = offset + (json_int_t)tensor->bytes;
        json_object_set_new(header, tensor->name,
                            json_pack("{s:s, s:o, s:[II]}", "dtype", tensor->dtype, "shape", shape,
                                      "data_offsets", offset, end));
        offset = end;
    }

    size_t length = json_dumpb(header, NULL, 0, JSON_COMPACT);
    uint64_t padded = round_up(length, 8); /* with spaces, which aligns the data */
    text_append(out, &padded, sizeof padded);
    char *json = memset(text_extend(out, padded), ' ', padded);
    json_dumpb(header, json, length, JSON_COMPACT);
    json_decref(header);
}
