/* The types of key that hold several strings. */
#include "base/memory.h"
#include "rpc/job/values.h"
#include "rpc/proto/message.h"

#include <stdlib.h>
#include <string.h>

static void read_words(const struct key_reader *reader, const struct key *key, const struct node *node,
                       struct field field)
{
    char ***words = field.value;
    for (size_t i = 0; i < (node->kind == NODE_LIST ? node->count : 1); i++) {
        const struct node *item = node->kind == NODE_LIST ? node->children[i] : node;
        const char *text = value_scalar(reader, key->name, item, key->type->describe(key).string);
        char *word = !text                     ? NULL
                     : key->type == &key_paths ? value_path(reader, key->name, item)
                                               : string_copy(text);
        if (word)
            *APPEND(*words, *field.count) = word;
    }
}

static void write_words(const struct key *key, struct field field, struct text *out)
{
    (void)key;
    if (*field.count > 0)
        value_write_strings(*(char ***)field.value, *field.count, out);
}

static struct short_string describe_words(const struct key *key)
{
    return key->type == &key_paths ? (struct short_string){"a list of paths"}
                                   : (struct short_string){"a list of strings"};
}

const struct key_type key_words = {read_words, write_words, describe_words};
const struct key_type key_paths = {read_words, write_words, describe_words};

static struct short_string describe_map(const struct key *key)
{
    (void)key;
    return (struct short_string){"a map of names to strings"};
}

/* Each entry is kept as NAME=VALUE. */
static void read_map(const struct key_reader *reader, const struct key *key, const struct node *node,
                     struct field field)
{
    if (node->kind != NODE_MAP) {
        diagnostics_add(reader->diagnostics, key->name, "expected %s, found %s", describe_map(key).string,
                        node_describe(node));
        return;
    }

    char ***entries = field.value;
    for (size_t i = 0; i < node->count; i++) {
        const struct node *entry = node->children[i];
        char *dotted = string_format("%s.%s", key->name, entry->name);
        const char *value = value_scalar(reader, dotted, entry, "a string");
        if (!*entry->name || strpbrk(entry->name, "=\n"))
            diagnostics_add(reader->diagnostics, key->name, "%s is not a name",
                            format_quoted(entry->name).string);
        else if (value)
            *APPEND(*entries, *field.count) = string_format("%s=%s", entry->name, value);
        free(dotted);
    }
}

static void write_map(const struct key *key, struct field field, struct text *out)
{
    (void)key;
    for (size_t i = 0; i < *field.count; i++) {
        char *name = string_copy((*(char ***)field.value)[i]), *value = name + strcspn(name, "=");
        *value++ = '\0';
        text_printf(out, "%s", i == 0 ? "{" : ", ");
        value_write_string(name, out);
        text_printf(out, ": ");
        value_write_string(value, out);
        text_printf(out, "%s", i + 1 == *field.count ? "}" : "");
        free(name);
    }
}

const struct key_type key_map = {read_map, write_map, describe_map};

/* Each package becomes a line of a requirements file, where it must not be an option or run into the next. */
static void read_requirements(const struct key_reader *reader, const struct key *key, const struct node *node,
                              struct field field)
{
    if (node->kind == NODE_LIST && node->count == 0)
        return;

    RequirementsSpec *spec = *(RequirementsSpec **)field.value =
        message_create(&requirements_spec__descriptor);
    char *file = node->kind == NODE_SCALAR ? value_path(reader, key->name, node) : NULL;
    if (file)
        spec->file = file;
    else if (node->kind != NODE_SCALAR)
        read_words(reader, key, node, (struct field){&spec->packages, .count = &spec->n_packages});

    for (size_t i = 0; i < spec->n_packages; i++) {
        const char *package = spec->packages[i] + strspn(spec->packages[i], " \t");
        if (!*package || strchr("-#", *package) || strpbrk(package, "\n\r\\"))
            diagnostics_add(reader->diagnostics, key->name,
                            "expected one requirement, such as peft==0.17.1, found %s; options go in a "
                            "requirements file",
                            format_quoted(spec->packages[i]).string);
        else if (strchr("<>=!", *package) || strncmp(package, "~=", 2) == 0)
            diagnostics_add(reader->diagnostics, key->name,
                            "%s names no package; put quotes around a requirement that has a comma",
                            format_quoted(package).string);
    }
}

static void write_requirements(const struct key *key, struct field field, struct text *out)
{
    (void)key;
    const RequirementsSpec *spec = *(RequirementsSpec **)field.value;
    if (spec && *spec->file)
        value_write_string(spec->file, out);
    else if (spec)
        value_write_strings(spec->packages, spec->n_packages, out);
}

static struct short_string describe_requirements(const struct key *key)
{
    (void)key;
    return (struct short_string){"a list of requirements, or the path of a requirements file"};
}

const struct key_type key_requirements = {read_requirements, write_requirements, describe_requirements};
