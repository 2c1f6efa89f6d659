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

static bool is_unbuilt(const char *name)
{
    static const char *const names[] = {"csv", "label", "text", "tokens"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcmp(name, names[i]) == 0)
            return true;
    return false;
}

static void read_part(const struct reading *reading, const char *key, const struct node *node,
                      SourceSpec *spec)
{
    char **field = strcmp(node->name, "x") == 0 ? &spec->x : strcmp(node->name, "y") == 0 ? &spec->y : NULL;
    if (field) {
        char *path = value_path(reading, key, node);
        *field = path ? path : *field;
    } else if (is_unbuilt(node->name)) {
        value_blame_unbuilt(reading, key, "this kind of source");
    } else {
        value_blame_unknown(reading, key, node->name, (const char *const[]){"x", "y", NULL});
    }
}

static SourceSpec *read_source(const struct reading *reading, const char *key, const struct node *node)
{
    SourceSpec *spec = message_create(&source_spec__descriptor);
    if (node->kind != NODE_MAP) {
        faults_add(reading->faults, key, "expected {x: FILE, y: FILE}, found %s", node_describe(node));
        return spec;
    }

    for (size_t i = 0; i < node->count; i++) {
        char *inner = string_format("%s.%s", key, node->children[i]->name);
        read_part(reading, inner, node->children[i], spec);
        free(inner);
    }
    if ((!*spec->x || !*spec->y) && !faults_touch(reading->faults, key))
        faults_add(reading->faults, key, "needs %s",
                   *spec->x ? "y, the file of targets" : "x, the file of inputs");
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
        text_printf(out, "%s{x: ", i > 0 ? ", " : list ? "[" : "");
        value_write_string(spec->x, out);
        text_printf(out, ", y: ");
        value_write_string(spec->y, out);
        text_printf(out, "}");
    }
    text_printf(out, "%s", list ? "]" : "");
}

static struct phrase describe_sources(const struct key *key)
{
    (void)key;
    return (struct phrase){"{x, y}, or a list of them"};
}

const struct key_type key_sources = {read_sources, write_sources, describe_sources};
