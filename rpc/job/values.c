#include "rpc/job/values.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/spelling.h"
#include "rpc/proto/message.h"

#include <ctype.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { NAME_MAX_BYTES = 128 };

const char *value_scalar(const struct key_reader *reader, const char *key, const struct node *node,
                         const char *expected)
{
    if (node->kind != NODE_SCALAR)
        diagnostics_add(reader->diagnostics, key, "expected %s, found %s", expected, node_describe(node));
    return node->text;
}

char *value_path(const struct key_reader *reader, const char *key, const struct node *node)
{
    const char *path = value_scalar(reader, key, node, "a path");
    const char *home = reader->job->source ? reader->job->source->home : getenv("HOME");
    if (!path)
        return NULL;
    if (!*path || strlen(path) >= PATH_MAX) {
        diagnostics_add(reader->diagnostics, key, "expected a path of 1 to %d bytes", PATH_MAX - 1);
        return NULL;
    }
    char *absolute = home && *home && strncmp(path, "~/", 2) == 0 ? path_join(home, path + 2)
                                                                  : path_join(reader->job->folder, path);
    if (*path != '/')
        *APPEND(reader->job->relative, reader->job->n_relative) = string_copy(absolute);
    return absolute;
}

void value_report_unknown(const struct key_reader *reader, const char *key, const char *name,
                          const char *const *words)
{
    struct error err = {"unknown key"};
    struct spelling spelling = {.typed = name};
    for (; *words; words++)
        spelling_offer(&spelling, *words);
    spelling_advise(&spelling, "allowed", &err);
    diagnostics_add(reader->diagnostics, key, "%s", err.message);
}

static bool is_plain(const char *string)
{
    if (!*string || strcasecmp(string, "null") == 0 ||
        (string[0] == '-' && !isalnum((unsigned char)string[1])))
        return false;
    for (; *string; string++)
        if (!isalnum((unsigned char)*string) && !strchr("_-+./", *string))
            return false;
    return true;
}

/* YAML folds or forbids these, unless they are escaped: controls, line and paragraph separators,
 * the byte order mark and non-characters. Returns the length of the one at `c`, or 0. */
static size_t unprintable(const unsigned char *c, unsigned *code)
{
    size_t length = c[0] < 0x80                             ? 1
                    : c[0] == 0xC2 && c[1]                  ? 2
                    : (c[0] & 0xF0) == 0xE0 && c[1] && c[2] ? 3
                                                            : 0;
    *code = length == 3 ? (c[0] & 0xFU) << 12 | (c[1] & 0x3FU) << 6 | (c[2] & 0x3FU) : c[length == 2];
    bool escaped = *code < ' ' || (*code >= 0x7F && *code < 0xA0) || *code == 0x2028 || *code == 0x2029 ||
                   *code == 0xFEFF || *code >= 0xFFFE;
    return escaped ? length : 0;
}

void value_write_string(const char *string, struct text *out)
{
    if (is_plain(string)) {
        text_printf(out, "%s", string);
        return;
    }

    text_printf(out, "\"");
    for (const unsigned char *c = (const unsigned char *)string; *c;) {
        unsigned code;
        size_t length = unprintable(c, &code);
        if (length > 0)
            text_printf(out, "\\u%04X", code);
        else
            text_printf(out, "%s%c", *c == '"' || *c == '\\' ? "\\" : "", *c);
        c += length > 0 ? length : 1;
    }
    text_printf(out, "\"");
}

void value_write_strings(char *const *strings, size_t count, struct text *out)
{
    text_printf(out, "[");
    for (size_t i = 0; i < count; i++) {
        text_printf(out, "%s", i ? ", " : "");
        value_write_string(strings[i], out);
    }
    text_printf(out, "]");
}

static const char *scalar_of(const struct key_reader *reader, const struct key *key, const struct node *node)
{
    return value_scalar(reader, key->name, node, key->type->describe(key).string);
}

/* Whole numbers */

static void read_integer(const struct key_reader *reader, const struct key *key, const struct node *node,
                         struct field field)
{
    struct error err;
    const char *text = scalar_of(reader, key, node);
    if (text && !scalar_integer(text, key->least, key->most, field.value, &err))
        diagnostics_add(reader->diagnostics, key->name, "%s", err.message);
}

static void write_integer(const struct key *key, struct field field, struct text *out)
{
    int64_t value = *(int64_t *)field.value;
    if (value != 0 || key->fallback)
        text_printf(out, "%" PRId64, value);
}

static struct short_string describe_integer(const struct key *key)
{
    return describe_integer_range(key->least, key->most);
}

const struct key_type key_integer = {read_integer, write_integer, describe_integer};

static void read_range(const struct key_reader *reader, const struct key *key, const struct node *node,
                       WorkersSpec *range)
{
    for (size_t i = 0; i < node->count; i++) {
        const char *name = node->children[i]->name;
        char *dotted = string_format("%s.%s", key->name, name);
        struct key inner = {dotted, &key_integer, .least = key->least, .most = key->most};
        bool is_min = strcmp(name, "min") == 0;
        if (is_min || strcmp(name, "max") == 0)
            read_integer(reader, &inner, node->children[i],
                         (struct field){.value = is_min ? &range->min : &range->max});
        else
            value_report_unknown(reader, dotted, name, (const char *const[]){"min", "max", NULL});
        free(dotted);
    }

    if (diagnostics_cover(reader->diagnostics, key->name))
        return;
    if (!range->min || !range->max)
        diagnostics_add(reader->diagnostics, key->name, "a range needs both min and max");
    else if (range->min > range->max)
        diagnostics_add(reader->diagnostics, key->name, "min is %" PRId64 ", which is above max, %" PRId64,
                        range->min, range->max);
}

static void read_workers(const struct key_reader *reader, const struct key *key, const struct node *node,
                         struct field field)
{
    WorkersSpec *range = *(WorkersSpec **)field.value = message_create(&workers_spec__descriptor);
    if (node->kind == NODE_MAP) {
        read_range(reader, key, node, range);
    } else {
        read_integer(reader, key, node, (struct field){.value = &range->max});
        range->min = range->max;
    }
}

static void write_workers(const struct key *key, struct field field, struct text *out)
{
    (void)key;
    const WorkersSpec *range = *(WorkersSpec **)field.value;
    if (range->min < range->max)
        text_printf(out, "{min: %" PRId64 ", max: %" PRId64 "}", range->min, range->max);
    else
        text_printf(out, "%" PRId64, range->max);
}

static struct short_string describe_workers(const struct key *key)
{
    struct short_string short_string;
    snprintf(short_string.string, sizeof short_string.string, "%.70s, or {min, max}",
             describe_integer(key).string);
    return short_string;
}

const struct key_type key_workers = {read_workers, write_workers, describe_workers};

/* Numbers */

static void read_number(const struct key_reader *reader, const struct key *key, const struct node *node,
                        struct field field)
{
    struct error err;
    const char *text = scalar_of(reader, key, node);
    if (text && !scalar_number(text, key->bounds, field.value, &err))
        diagnostics_add(reader->diagnostics, key->name, "%s", err.message);
}

/* YAML 1.1 readers take 1e-08 for a string, and 1.0e-08 for a number. */
static void append_number(double number, struct text *out)
{
    struct short_string digits = format_number(number);
    int mantissa = (int)strcspn(digits.string, "e");
    bool needs_point = digits.string[mantissa] && !strchr(digits.string, '.');
    text_printf(out, "%.*s%s%s", mantissa, digits.string, needs_point ? ".0" : "", digits.string + mantissa);
}

static void write_number(const struct key *key, struct field field, struct text *out)
{
    double value = *(double *)field.value;
    if (value != 0 || key->fallback)
        append_number(value, out);
}

static struct short_string describe_number(const struct key *key)
{
    return describe_number_range(key->bounds);
}

const struct key_type key_number = {read_number, write_number, describe_number};

static void read_pair(const struct key_reader *reader, const struct key *key, const struct node *node,
                      struct field field)
{
    if (node->kind != NODE_LIST || node->count != 2) {
        diagnostics_add(reader->diagnostics, key->name, "expected a list of two numbers, such as %s",
                        key->fallback);
        return;
    }

    double *pair = *(double **)field.value = memory_new(2, sizeof *pair);
    *field.count = 2;
    for (size_t i = 0; i < 2; i++)
        read_number(reader, key, node->children[i], (struct field){.value = &pair[i]});
}

static void write_pair(const struct key *key, struct field field, struct text *out)
{
    (void)key;
    for (size_t i = 0; i < *field.count; i++) {
        text_printf(out, "%s", i == 0 ? "[" : ", ");
        append_number((*(double **)field.value)[i], out);
        text_printf(out, "%s", i + 1 == *field.count ? "]" : "");
    }
}

static struct short_string describe_pair(const struct key *key)
{
    struct short_string short_string;
    snprintf(short_string.string, sizeof short_string.string, "two, each %.80s",
             describe_number_range(key->bounds).string);
    return short_string;
}

const struct key_type key_pair = {read_pair, write_pair, describe_pair};

/* Booleans */

static void read_boolean(const struct key_reader *reader, const struct key *key, const struct node *node,
                         struct field field)
{
    struct error err;
    bool value;
    const char *text = scalar_of(reader, key, node);
    if (text && scalar_boolean(text, &value, &err))
        *(protobuf_c_boolean *)field.value = value;
    else if (text)
        diagnostics_add(reader->diagnostics, key->name, "%s", err.message);
}

static void write_boolean(const struct key *key, struct field field, struct text *out)
{
    (void)key;
    text_printf(out, "%s", *(protobuf_c_boolean *)field.value ? "true" : "false");
}

static struct short_string describe_boolean(const struct key *key)
{
    (void)key;
    return (struct short_string){"true or false"};
}

const struct key_type key_boolean = {read_boolean, write_boolean, describe_boolean};

/* Times */

static void read_duration(const struct key_reader *reader, const struct key *key, const struct node *node,
                          struct field field)
{
    struct error err;
    const char *text = scalar_of(reader, key, node);
    if (text && !scalar_duration(text, key->bounds, field.value, &err))
        diagnostics_add(reader->diagnostics, key->name, "%s", err.message);
}

static void write_duration(const struct key *key, struct field field, struct text *out)
{
    int64_t milliseconds = *(int64_t *)field.value;
    if (milliseconds == 0 && !key->fallback)
        return;
    if (milliseconds % 1000 == 0)
        text_printf(out, "%" PRId64 "s", milliseconds / 1000);
    else
        text_printf(out, "%" PRId64 "ms", milliseconds);
}

static struct short_string describe_duration(const struct key *key)
{
    (void)key;
    return (struct short_string){"a time such as 500ms, 10s or 2m"};
}

const struct key_type key_duration = {read_duration, write_duration, describe_duration};

/* Strings */

static void write_string(const struct key *key, struct field field, struct text *out)
{
    (void)key;
    if (**(char **)field.value)
        value_write_string(*(char **)field.value, out);
}

static void read_choice(const struct key_reader *reader, const struct key *key, const struct node *node,
                        struct field field)
{
    struct error err;
    int index;
    const char *text = scalar_of(reader, key, node);
    if (text && scalar_choice(text, key->choices, &index, &err))
        *(char **)field.value = string_copy(key->choices[index]);
    else if (text)
        diagnostics_add(reader->diagnostics, key->name, "%s", err.message);
}

static struct short_string describe_choice(const struct key *key)
{
    struct short_string short_string = {""};
    for (const char *const *choice = key->choices; *choice; choice++) {
        size_t length = strlen(short_string.string);
        const char *joint = choice == key->choices ? "" : choice[1] ? ", " : " or ";
        snprintf(short_string.string + length, sizeof short_string.string - length, "%s%s", joint, *choice);
    }
    return short_string;
}

const struct key_type key_choice = {read_choice, write_string, describe_choice};

static struct short_string describe_name(const struct key *key)
{
    (void)key;
    return (struct short_string){"one line of up to 128 bytes"};
}

static void read_name(const struct key_reader *reader, const struct key *key, const struct node *node,
                      struct field field)
{
    const char *text = scalar_of(reader, key, node);
    if (!text)
        return;

    bool good = *text && strlen(text) <= NAME_MAX_BYTES;
    for (const char *c = text; good && *c; c++)
        good = !iscntrl((unsigned char)*c);
    if (good)
        *(char **)field.value = string_copy(text);
    else
        diagnostics_add(reader->diagnostics, key->name, "expected %s, found %s", describe_name(key).string,
                        format_quoted(text).string);
}

const struct key_type key_name = {read_name, write_string, describe_name};

static void read_path(const struct key_reader *reader, const struct key *key, const struct node *node,
                      struct field field)
{
    char *path = value_path(reader, key->name, node);
    if (path)
        *(char **)field.value = path;
}

static struct short_string describe_path(const struct key *key)
{
    (void)key;
    return (struct short_string){"a path"};
}

const struct key_type key_path = {read_path, write_string, describe_path};
