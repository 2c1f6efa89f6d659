/* The `data.train` and `data.val` keys: one source, or a list whose samples follow one another. */
#include "base/memory.h"
#include "rpc/job/document.h"
#include "rpc/job/job.h"
#include "rpc/job/values.h"
#include "rpc/proto/message.h"

#include <stdlib.h>
#include <string.h>

char *job_source_key(const char *key, size_t index, size_t count)
{
    return count > 1 ? string_format("%s.%zu", key, index) : string_copy(key);
}

void job_source_report(struct diagnostics *diagnostics, const char *key, const char *part,
                       const struct error *err)
{
    char *inner = strcmp(key, JOB_INPUT_KEY) == 0 ? string_copy(key) : string_format("%s.%s", key, part);
    diagnostics_add(diagnostics, inner, "%s", err->message);
    free(inner);
}

#define FORMS "{x, y}, {csv, label}, {text} or {tokens}"
#define FIELD(name) #name, offsetof(SourceSpec, name)

enum form { ARRAYS = 1, TABLE = 2, TEXT = 4, TOKENS = 8 };

/* The keys of a source. Those that make a form come first, and its options follow. */
static const struct part {
    const char *name;
    size_t offset;
    unsigned forms;
    enum { PATH, WORD, OPTION, BOOLEAN_OPTION } kind;
    const char *meaning;
    const char *const *choices; /* NULL for any */
} parts[] = {
    {FIELD(x), ARRAYS, PATH, .meaning = "the file of inputs"},
    {FIELD(y), ARRAYS, PATH, .meaning = "the file of targets"},
    {FIELD(csv), TABLE, PATH, .meaning = "the table's file"},
    {FIELD(label), TABLE, WORD, .meaning = "the name of the column of targets"},
    {FIELD(text), TEXT, PATH, .meaning = "a file of text, whose bytes are the tokens"},
    {FIELD(tokens), TOKENS, PATH, .meaning = "a file of tokens"},

    {FIELD(x_array), ARRAYS, OPTION, .meaning = "the name of an array in an NPZ file"},
    {FIELD(y_array), ARRAYS, OPTION, .meaning = "the name of an array in an NPZ file"},
    {FIELD(tokens_array), TOKENS, OPTION, .meaning = "the name of an array in an NPZ file"},
    {FIELD(dtype), TOKENS, OPTION, "the type of raw tokens",
     WORDS("uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")},
    {FIELD(encoding), TABLE | TEXT, OPTION, .meaning = "the name of an encoding"},
    {FIELD(decimal), TABLE, OPTION, "the decimal mark", WORDS("point", "comma")},
    {FIELD(delimiter), TABLE, OPTION, "the delimiter's name",
     WORDS("comma", "semicolon", "tab", "pipe", "spaces")},
    {FIELD(header), TABLE, BOOLEAN_OPTION, .meaning = "true or false"},
};

static char **field_of(const SourceSpec *spec, const struct part *part)
{
    return (void *)((char *)spec + part->offset);
}

static bool is_option(const struct part *part)
{
    return part->kind >= OPTION;
}

const char *job_source_path(const SourceSpec *spec)
{
    return *spec->csv ? spec->csv : *spec->text ? spec->text : *spec->tokens ? spec->tokens : spec->x;
}

const SourceSpec *job_first_table(SourceSpec *const *specs, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (*specs[i]->csv)
            return specs[i];
    return NULL;
}

/* NULL after reporting an error at `key`. The caller frees it. */
static char *read_value(const struct key_reader *reader, const char *key, const struct node *node,
                        const struct part *part)
{
    if (part->kind == PATH)
        return value_path(reader, key, node);

    struct error err;
    bool truth;
    int choice;
    const char *word = value_scalar(reader, key, node, part->meaning);
    if (!word)
        return NULL;
    if (part->kind == BOOLEAN_OPTION)
        word = !scalar_boolean(word, &truth, &err) ? NULL : truth ? "true" : "false";
    else if (part->choices)
        word = scalar_choice(word, part->choices, &choice, &err) ? part->choices[choice] : NULL;
    if (!word)
        diagnostics_add(reader->diagnostics, key, "%s", err.message);
    return word ? string_copy(word) : NULL;
}

/* If the source `has_file` already, the keys for files are unknown. */
static void read_parts(const struct key_reader *reader, const char *key, const struct node *map,
                       bool has_file, SourceSpec *spec)
{
    for (size_t i = 0; i < map->count; i++) {
        const struct node *node = map->children[i];
        const char *names[COUNT_OF(parts) + 1] = {0}, **name = names;
        const struct part *found = NULL;
        for (const struct part *part = parts; part < parts + COUNT_OF(parts); part++)
            if ((!has_file || part->kind != PATH) && strcmp(*name++ = part->name, node->name) == 0)
                found = part;

        char *inner = string_format("%s.%s", key, node->name), *value;
        if (!found)
            value_report_unknown(reader, inner, node->name, names);
        else if (!(node->kind == NODE_NULL && is_option(found)) &&
                 (value = read_value(reader, inner, node, found)))
            *field_of(spec, found) = value;
        free(inner);
    }
}

/* Returns the part that tells its form, or NULL after reporting an error at `key`. */
static const struct part *find_form(struct diagnostics *diagnostics, const char *key, const SourceSpec *spec)
{
    const struct part *first = parts, *end = parts + COUNT_OF(parts);
    while (!is_option(first) && !**field_of(spec, first))
        first++;
    if (is_option(first)) {
        diagnostics_add(diagnostics, key, "expected " FORMS);
        return NULL;
    }

    for (const struct part *part = parts; part < end; part++) {
        if (**field_of(spec, part) && !(part->forms & first->forms)) {
            diagnostics_add(diagnostics, key, "has both %s and %s%s", first->name, part->name,
                            is_option(part) ? ", which is for another kind of file" : "; a source is " FORMS);
            return NULL;
        }
    }
    return first;
}

static SourceSpec *read_source(const struct key_reader *reader, const char *key, const struct node *node)
{
    SourceSpec *spec = message_create(&source_spec__descriptor);
    if (node->kind != NODE_MAP) {
        diagnostics_add(reader->diagnostics, key, "expected " FORMS ", found %s", node_describe(node));
        return spec;
    }

    read_parts(reader, key, node, false, spec);
    const struct part *first =
        diagnostics_cover(reader->diagnostics, key) ? NULL : find_form(reader->diagnostics, key, spec);
    for (const struct part *part = parts; first && !is_option(part); part++)
        if (part->forms == first->forms && !**field_of(spec, part))
            diagnostics_add(reader->diagnostics, key, "needs %s, %s", part->name, part->meaning);
    return spec;
}

void job_read_input_options(SourceSpec *spec, const struct strings *settings, struct diagnostics *diagnostics)
{
    struct node *root = node_create(NODE_MAP, LINE_COMMAND);
    for (size_t i = 0; i < settings->count; i++)
        document_set(root, settings->items[i], diagnostics);

    const struct node *options = node_find(root, JOB_INPUT_KEY);
    if (options)
        read_parts(&(struct key_reader){.diagnostics = diagnostics}, JOB_INPUT_KEY, options, true, spec);
    find_form(diagnostics, JOB_INPUT_KEY, spec);
    node_destroy(root);
}

static void read_sources(const struct key_reader *reader, const struct key *key, const struct node *node,
                         struct field field)
{
    size_t count = node->kind == NODE_LIST ? node->count : 1;
    if (count == 0 && key->required)
        diagnostics_add(reader->diagnostics, key->name, "needs at least one source");

    SourceSpec ***specs = field.value;
    for (size_t i = 0; i < count; i++) {
        char *inner = job_source_key(key->name, i, count);
        SourceSpec *spec = read_source(reader, inner, node->kind == NODE_LIST ? node->children[i] : node);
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

static struct short_string describe_sources(const struct key *key)
{
    (void)key;
    return (struct short_string){FORMS ", or a list of them"};
}

const struct key_type key_sources = {read_sources, write_sources, describe_sources};
