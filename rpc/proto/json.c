/* Works by reflection, so a new field or event needs only a line of executor.proto. Jansson escapes
 * the strings; numbers are printed here, because it cannot give each its shortest form. */
#include "rpc/proto/json.h"

#include "base/file.h"
#include "base/memory.h"

#include <assert.h>
#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

char *string_valid_utf8(const char *string)
{
    json_t *value = json_string(string);
    char *copy = string_copy(string);
    for (char *c = copy; !value && *c; c++)
        if (*c & 0x80)
            *c = '?';
    json_decref(value);
    return copy;
}

void string_write_json(const char *string, struct text *out)
{
    char *valid = string_valid_utf8(string);
    json_t *value = json_string_nocheck(valid);
    free(valid);

    size_t length = json_dumpb(value, NULL, 0, JSON_ENCODE_ANY);
    json_dumpb(value, text_extend(out, length), length, JSON_ENCODE_ANY);
    json_decref(value);
}

static void write_double(double number, struct text *out)
{
    struct short_string digits = format_number(number);
    if (isfinite(number))
        text_printf(out, "%s%s", digits.string, strpbrk(digits.string, ".e") ? "" : ".0");
    else
        text_printf(out, "null");
}

static const void *member(const ProtobufCMessage *message, unsigned offset)
{
    return (const char *)message + offset;
}

static bool is_present(const ProtobufCMessage *message, const ProtobufCFieldDescriptor *field)
{
    return !(field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF) ||
           *(const uint32_t *)member(message, field->quantifier_offset) == field->id;
}

static void write_list(const ProtobufCMessage *message, const ProtobufCFieldDescriptor *field,
                       struct text *out)
{
    assert(field->label == PROTOBUF_C_LABEL_REPEATED);
    void *const *items = *(void *const *const *)member(message, field->offset);

    text_printf(out, "[");
    for (size_t i = 0; i < *(const size_t *)member(message, field->quantifier_offset); i++) {
        text_printf(out, "%s", i ? ", " : "");
        if (field->type == PROTOBUF_C_TYPE_STRING)
            string_write_json(items[i], out);
        else if (field->type == PROTOBUF_C_TYPE_INT64)
            text_printf(out, "%" PRId64, ((const int64_t *)(const void *)items)[i]);
        else
            message_write_json(items[i], out);
    }
    text_printf(out, "]");
}

static void write_fields(const ProtobufCMessage *message, const char *separator, struct text *out)
{
    for (unsigned i = 0; i < message->descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &message->descriptor->fields[i];
        const void *value = member(message, field->offset);
        if (!is_present(message, field))
            continue;

        text_printf(out, "%s\"%s\": ", separator, field->name);
        separator = ", ";
        if (field->label == PROTOBUF_C_LABEL_REPEATED)
            write_list(message, field, out);
        else if (field->type == PROTOBUF_C_TYPE_INT64)
            text_printf(out, "%" PRId64, *(const int64_t *)value);
        else if (field->type == PROTOBUF_C_TYPE_DOUBLE)
            write_double(*(const double *)value, out);
        else if (field->type == PROTOBUF_C_TYPE_BOOL)
            text_printf(out, "%s", *(const protobuf_c_boolean *)value ? "true" : "false");
        else if (field->type == PROTOBUF_C_TYPE_MESSAGE)
            message_write_json(*(ProtobufCMessage *const *)value, out);
        else
            string_write_json(*(char *const *)value, out);
    }
}

void message_write_json(const void *message, struct text *out)
{
    text_printf(out, "{");
    write_fields(message, "", out);
    text_printf(out, "}");
}

void record_write_json(const Record *record, struct text *out)
{
    const ProtobufCFieldDescriptor *kind =
        protobuf_c_message_descriptor_get_field(&record__descriptor, record->kind_case);
    if (!kind)
        return;

    text_printf(out, "{\"event\": \"%s\", \"time\": %" PRId64 ".%06" PRId64, kind->name,
                record->time / 1000000, record->time % 1000000);
    write_fields(*(ProtobufCMessage *const *)member(&record->base, kind->offset), ", ", out);
    text_printf(out, "}\n");
}

enum status json_read_file(const char *path, json_t **out, struct error *err)
{
    *out = NULL;
    struct mapping file;
    enum status status = file_map(path, &file, err);
    if (status != STATUS_OK)
        return status;

    json_error_t problem;
    json_t *root = json_loadb((const char *)file.bytes, file.size, 0, &problem);
    file_unmap(&file);
    if (!root)
        return error_set(err, STATUS_INVALID, "%s:%d: not valid JSON: %s", path, problem.line, problem.text);
    if (!json_is_object(root)) {
        json_decref(root);
        return error_set(err, STATUS_INVALID, "%s: expected a JSON object", path);
    }
    *out = root;
    return STATUS_OK;
}
