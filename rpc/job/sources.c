/* The `data.train` and `data.val` keys: one source, or a list whose samples follow one another. */
#include "base/memory.h"
#include "rpc/job/job.h"
#include "rpc/job/values.h"
#include "rpc/proto/message.h"

#include <stdlib.h>
#include <string.h>

char *job_source_key(const char *key, size_t index, size_t count)
{
    return count > 1 ? string_format("%s.%zu", key, index) : string_copy(key);
}

#define FORMS "{x, y}, {csv, label}, {text} or {tokens}"

/* The parts of a source. One that needs another stands next to it. */
static const struct part {
    const char *name, *meaning;
    size_t offset;
    int form;
} parts[] = {
    {"x", "the file of inputs", offsetof(SourceSpec, x), 0},
    {"y", "the file of targets", offsetof(SourceSpec, y), 0},
    {"csv", "the table's file", offsetof(SourceSpec, csv), 1},
    {"label", "the name of the column of targets", offsetof(SourceSpec, label), 1},
    {"text", "a file whose bytes are the tokens", offsetof(SourceSpec, text), 2},
    {"tokens", "a file of tokens", offsetof(SourceSpec, tokens), 3},
};

static char **field_of(const SourceSpec *spec, const struct part *part)
{
    return (void *)((char *)spec + part->offset);
}

static bool is_path(const struct part *part)
{
    return part->offset != offsetof(SourceSpec, label);
}

const char *job_source_path(const SourceSpec *spec)
{
    return *spec->csv ? spec->csv : *spec->text ? spec->text : *spec->tokens ? spec->tokens : spec->x;
}

static void read_part(const struct reading *reading, const char *key, const struct node *node,
                      SourceSpec *spec)
{
    const char *names[COUNT_OF(parts) + 1] = {0};
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        names[i] = parts[i].name;
        if (strcmp(node->name, parts[i].name) != 0)
            continue;

        const char *word = is_path(&parts[i]) ? NULL : value_scalar(reading, key, node, parts[i].meaning);
        char *value = is_path(&parts[i]) ? value_path(reading, key, node) : word ? string_copy(word) : NULL;
        if (value)
            *field_of(spec, &parts[i]) = value;
        return;
    }
    value_blame_unknown(reading, key, node->name, names);
}

static void check_form(const struct reading *reading, const char *key, const SourceSpec *spec)
{
    const struct part *first = parts, *end = parts + COUNT_OF(parts);
    while (first < end && !**field_of(spec, first))
        first++;
    if (first == end)
        faults_add(reading->faults, key, "expected " FORMS);

    for (const struct part *part = parts; first < end && part < end; part++) {
        if (**field_of(spec, part) && part->form != first->form) {
            faults_add(reading->faults, key, "has both %s and %s; a source is " FORMS, first->name,
                       part->name);
            return;
        }
    }
    for (const struct part *part = first; part < end; part++)
        if (part->form == first->form && !**field_of(spec, part))
            faults_add(reading->faults, key, "needs %s, %s", part->name, part->meaning);
}

static SourceSpec *read_source(const struct reading *reading, const char *key, const struct node *node)
{
    SourceSpec *spec = message_create(&source_spec__descriptor);
    if (node->kind != NODE_MAP) {
        faults_add(reading->faults, key, "expected " FORMS ", found %s", node_describe(node));
        return spec;
    }

    for (size_t i = 0; i < node->count; i++) {
        char *inner = string_format("%s.%s", key, node->children[i]->name);
        read_part(reading, inner, node->children[i], spec);
        free(inner);
    }
    if (!faults_touch(reading->faults, key))
        check_form(reading, key, spec);
    return spec;
}

static void read_sources(const struct reading *reading, const struct key *key, const struct node *node,
                         struct field field)
{
    size_t count = node->kind == NODE_LIST ? node->count : 1;
    if (count == 0 && key->required)
        faults_add(reading->faults, key->name, "needs at least one source");

    SourceSpec ***specs = field.value;
    for (size_t i = 0; i < count; i++) {
        char *inner = job_source_key(key->name, i, count);
        SourceSpec *spec = read_source(reading, inner, node->kind == NODE_LIST ? node->children[i] : node);
        *APPEND(*specs, *field.count) = spec;
        free(inner);
    }
}

static void write_sources(const struct key *key, struct field field, struct text *out)
{
    (void)key;
    bool list = *field.count > 1;
    for (size_t i = 0; i < *field.count; i++) {
        const SourceSpec *spec = (*(SourceSpec ***)field.value)[i];
        text_printf(out, "%s", i > 0 ? ", " : list ? "[" : "");
        const char *before = "{";
        for (const struct part *part = parts; part < parts + COUNT_OF(parts); part++) {
            if (**field_of(spec, part)) {
                text_printf(out, "%s%s: ", before, part->name);
                value_write_string(*field_of(spec, part), out);
                before = ", ";
            }
        }
        text_printf(out, "}");
    }
    text_printf(out, "%s", list ? "]" : "");
}

static struct phrase describe_sources(const struct key *key)
{
    (void)key;
    return (struct phrase){FORMS ", or a list of them"};
}

const struct key_type key_sources = {read_sources, write_sources, describe_sources};
