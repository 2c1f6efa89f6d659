#include "worker/data/format/header.h"

#include "base/memory.h"
#include "base/text.h"
#include "worker/data/format/magic.h"

#include <ctype.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define NPY_MAGIC "\x93NUMPY"

static enum status cut_short(struct error *err)
{
    return error_set(err, STATUS_INVALID, "truncated: the file ends inside its header");
}

static enum status too_many_dimensions(struct error *err)
{
    return error_set(err, STATUS_INVALID, "has more than the limit of %d dimensions", MAX_DIMENSIONS);
}

/* IDX: two zero bytes, a type, a rank, then the dimensions as big-endian 32-bit numbers. */
static enum status parse_idx(const unsigned char *bytes, size_t size, struct header *out, struct error *err)
{
    static const struct element types[] = {
        [0x08] = {ELEMENT_UNSIGNED, 1, true}, [0x09] = {ELEMENT_SIGNED, 1, true},
        [0x0B] = {ELEMENT_SIGNED, 2, true},   [0x0C] = {ELEMENT_SIGNED, 4, true},
        [0x0D] = {ELEMENT_FLOAT, 4, true},    [0x0E] = {ELEMENT_FLOAT, 8, true},
    };
    if (size < 4)
        return cut_short(err);
    if (bytes[2] >= COUNT_OF(types) || types[bytes[2]].size == 0)
        return error_set(err, STATUS_INVALID, "not an NPY or IDX file: IDX has no type 0x%02X", bytes[2]);
    if (bytes[3] > MAX_DIMENSIONS)
        return too_many_dimensions(err);

    *out = (struct header){.element = types[bytes[2]], .rank = bytes[3], .size = 4 + 4 * (size_t)bytes[3]};
    if (size < out->size)
        return cut_short(err);
    for (size_t i = 0; i < out->rank; i++)
        out->shape[i] = (size_t)element_read((struct element){ELEMENT_UNSIGNED, 4, true}, bytes + 4 + 4 * i);
    return STATUS_OK;
}

/* NPY's header is a Python literal: {'descr': '<f4', 'fortran_order': False, 'shape': (3, 4), } */
struct cursor {
    const unsigned char *at, *end;
};

static bool take(struct cursor *cursor, const char *word)
{
    while (cursor->at < cursor->end && isspace(*cursor->at))
        cursor->at++;

    size_t length = strlen(word);
    bool found = (size_t)(cursor->end - cursor->at) >= length && memcmp(cursor->at, word, length) == 0;
    cursor->at += found ? length : 0;
    return found;
}

static bool take_string(struct cursor *cursor, struct short_string *out)
{
    int quote = take(cursor, "'") ? '\'' : take(cursor, "\"") ? '"' : 0;
    const unsigned char *close = quote ? memchr(cursor->at, quote, (size_t)(cursor->end - cursor->at)) : NULL;
    if (!close)
        return false;

    snprintf(out->string, sizeof out->string, "%.*s", (int)(close - cursor->at), (const char *)cursor->at);
    cursor->at = close + 1;
    return true;
}

static bool take_size(struct cursor *cursor, size_t *out)
{
    take(cursor, "");
    const unsigned char *first = cursor->at;
    for (*out = 0; cursor->at < cursor->end && isdigit(*cursor->at); cursor->at++)
        if (__builtin_mul_overflow(*out, 10, out) || __builtin_add_overflow(*out, *cursor->at - '0', out))
            return false;

    bool found = cursor->at > first;
    take(cursor, "L"); /* as Python 2 wrote them */
    return found;
}

static enum status malformed(struct error *err)
{
    return error_set(err, STATUS_INVALID, "its NPY header is malformed");
}

static enum status parse_shape(struct cursor *cursor, struct header *out, struct error *err)
{
    if (!take(cursor, "("))
        return malformed(err);

    for (out->rank = 0; !take(cursor, ")");) {
        if (out->rank == MAX_DIMENSIONS)
            return too_many_dimensions(err);
        if (!take_size(cursor, &out->shape[out->rank++]))
            return malformed(err);
        if (!take(cursor, ","))
            return take(cursor, ")") ? STATUS_OK : malformed(err);
    }
    return STATUS_OK;
}

static enum status parse_type(struct cursor *cursor, struct header *out, struct error *err)
{
    struct short_string type = {"a structured type"};
    if (!take_string(cursor, &type) && !take(cursor, "["))
        return malformed(err);

    const char *name = type.string;
    bool is_number = strlen(name) == 3 && strchr("<>|=", name[0]) && strchr("buif", name[1]) &&
                     strchr(name[1] == 'f' ? "248" : "1248", name[2]);
    if (!is_number)
        return error_set(err, STATUS_INVALID, "holds %s; save it as plain numbers, such as float32",
                         format_quoted(name).string);

    out->element.kind = name[1] == 'f' ? ELEMENT_FLOAT : name[1] == 'i' ? ELEMENT_SIGNED : ELEMENT_UNSIGNED;
    out->element.size = (size_t)(name[2] - '0');
    out->element.big_endian = name[0] == '>';
    return STATUS_OK;
}

static enum status parse_order(struct cursor *cursor, struct header *out, struct error *err)
{
    out->fortran_order = take(cursor, "True");
    return out->fortran_order || take(cursor, "False") ? STATUS_OK : malformed(err);
}

static enum status parse_dictionary(struct cursor *cursor, struct header *out, struct error *err)
{
    static const struct {
        const char *key;
        enum status (*parse)(struct cursor *, struct header *, struct error *);
    } entries[] = {{"descr", parse_type}, {"fortran_order", parse_order}, {"shape", parse_shape}};

    bool seen[COUNT_OF(entries)] = {false};
    for (size_t count = 0; count < COUNT_OF(entries); count++) {
        struct short_string key;
        if (!take(cursor, count == 0 ? "{" : ",") || !take_string(cursor, &key) || !take(cursor, ":"))
            return malformed(err);

        size_t i = 0;
        while (i < COUNT_OF(entries) && (seen[i] || strcmp(entries[i].key, key.string) != 0))
            i++;
        enum status status = i < COUNT_OF(entries) ? entries[i].parse(cursor, out, err) : malformed(err);
        if (status != STATUS_OK)
            return status;
        seen[i] = true;
    }

    take(cursor, ",");
    return take(cursor, "}") ? STATUS_OK : malformed(err);
}

/* NPY: the magic, a major and a minor version, then the literal's length in 2 bytes or, from 2.0, in 4. */
static enum status parse_npy(const unsigned char *bytes, size_t size, struct header *out, struct error *err)
{
    if (size < 12)
        return cut_short(err);
    if (bytes[6] < 1 || bytes[6] > 3)
        return error_set(err, STATUS_INVALID, "is NPY version %d.%d, and versions 1 to 3 are read", bytes[6],
                         bytes[7]);

    struct element length = {ELEMENT_UNSIGNED, bytes[6] == 1 ? 2 : 4, false};
    *out = (struct header){.size = 8 + length.size + (size_t)element_read(length, bytes + 8)};
    if (out->size > HEADER_MAX_BYTES)
        return error_set(err, STATUS_INVALID, "its header is longer than the limit of %d bytes",
                         HEADER_MAX_BYTES);
    if (size < out->size)
        return cut_short(err);
    return parse_dictionary(&(struct cursor){bytes + 8 + length.size, bytes + out->size}, out, err);
}

bool header_is_npy(struct mapping file)
{
    return mapping_begins_with(file, NPY_MAGIC, strlen(NPY_MAGIC));
}

bool header_is_idx(struct mapping file)
{
    return mapping_begins_with(file, "\0\0", 2);
}

enum status header_parse(struct mapping file, struct header *out, struct error *err)
{
    enum status status = header_is_npy(file)   ? parse_npy(file.bytes, file.size, out, err)
                         : header_is_idx(file) ? parse_idx(file.bytes, file.size, out, err)
                         : magic_refuse(file, err) != STATUS_OK
                             ? STATUS_INVALID
                             : error_set(err, STATUS_INVALID, "not an NPY, NPZ or IDX file");
    if (status != STATUS_OK)
        return status;

    if (!shape_bytes(out->shape, out->rank, out->element.size, &out->file_size) ||
        __builtin_add_overflow(out->file_size, out->size, &out->file_size))
        return error_set(err, STATUS_INVALID, "its shape %s is larger than any file",
                         format_shape(out->shape, out->rank).string);
    return STATUS_OK;
}

void header_write_npy(const char *type, const size_t *shape, size_t rank, struct text *out)
{
    enum { HEADER_BYTES = 128, PREAMBLE_BYTES = 10 };
    size_t end = out->length + HEADER_BYTES;
    text_append(out, NPY_MAGIC, strlen(NPY_MAGIC));
    text_append(out, (const char[]){1, 0, HEADER_BYTES - PREAMBLE_BYTES, 0}, 4); /* the version and length */

    text_printf(out, "{'descr': '%s', 'fortran_order': False, 'shape': (%zu,", type, shape[0]);
    if (rank == 2)
        text_printf(out, " %zu", shape[1]);
    text_printf(out, ")}");
    text_printf(out, "%*s\n", (int)(end - 1 - out->length), "");
}
