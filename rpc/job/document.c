#include "rpc/job/document.h"

#include "base/memory.h"
#include "base/numbers.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <yaml.h>

#define STANDARD_TAG "tag:yaml.org,2002:"

struct anchor {
    char *name;
    const struct node *node;
};

struct parser {
    yaml_parser_t yaml;
    yaml_event_t event; /* the current one */
    const char *bytes;
    size_t size;
    bool from_command;
    struct diagnostics *diagnostics;
    struct text key; /* dotted, of the node being read */
    size_t nodes;
    struct anchor *anchors;
    size_t anchor_count;
    struct node *discarded; /* values that are not in the tree, and that anchors may still point into */
};

static int line_at(const struct parser *parser, size_t lines_before)
{
    return parser->from_command ? LINE_COMMAND : (int)lines_before + 1;
}

static int current_line(const struct parser *parser)
{
    return line_at(parser, parser->event.start_mark.line);
}

/* Ends the parse with an error about the whole document, whose key is empty. For --set, the error is about
 * that setting's key. */
static struct node *give_up(struct parser *parser, int line, const char *why)
{
    diagnostics_add_at(parser->diagnostics, line, parser->from_command ? text_string(&parser->key) : "", "%s",
                       why);
    return NULL;
}

static size_t count_lines(const char *bytes, size_t size)
{
    size_t lines = 0;
    for (size_t i = 0; i < size; i++)
        lines += bytes[i] == '\n';
    return lines;
}

static void explain_syntax(struct parser *parser)
{
    const yaml_parser_t *yaml = &parser->yaml;
    struct text why = {0};
    size_t line = yaml->problem_mark.line;

    text_printf(&why, "not valid YAML: %s", yaml->problem ? yaml->problem : "out of memory");
    if (yaml->error == YAML_READER_ERROR) {
        line = count_lines(parser->bytes, size_min(yaml->problem_offset, parser->size));
        text_printf(&why, "; save the file as UTF-8 text");
    } else if (yaml->context && !parser->from_command) {
        text_printf(&why, ", %s that began on line %zu", yaml->context, yaml->context_mark.line + 1);
    }
    if (yaml->error == YAML_SCANNER_ERROR && memchr(parser->bytes, '\t', parser->size))
        text_printf(&why, "; indent with spaces, not tabs");
    if (memmem(parser->bytes, parser->size, "\xC2\xA0", 2))
        text_printf(&why, "; the file has no-break spaces, which YAML does not take for spaces");
    if (memmem(parser->bytes, parser->size, "```", 3))
        text_printf(&why, "; remove the lines with ```");

    give_up(parser, line_at(parser, line), why.data);
    text_free(&why);
}

static bool advance(struct parser *parser)
{
    yaml_event_delete(&parser->event);
    if (yaml_parser_parse(&parser->yaml, &parser->event))
        return true;
    explain_syntax(parser);
    return false;
}

static bool fits(struct parser *parser, int depth)
{
    struct error err;
    if (depth > DOCUMENT_MAX_DEPTH)
        error_format(&err, "nested deeper than the limit of %d levels", DOCUMENT_MAX_DEPTH);
    else if (++parser->nodes > DOCUMENT_MAX_NODES)
        error_format(&err, "more than the limit of %d values", DOCUMENT_MAX_NODES);
    else
        return true;
    give_up(parser, current_line(parser), err.message);
    return false;
}

/* Counts a long scalar as several, so that aliases cannot multiply its bytes either. */
static bool copy_fits(struct parser *parser, const struct node *node, int depth)
{
    parser->nodes +=
        (node->text ? strlen(node->text) / 256 : 0) + (node->name ? strlen(node->name) / 256 : 0);
    bool good = fits(parser, depth);
    for (size_t i = 0; good && i < node->count; i++)
        good = copy_fits(parser, node->children[i], depth + 1);
    return good;
}

static struct node *read_alias(struct parser *parser, int depth)
{
    const char *name = (const char *)parser->event.data.alias.anchor;
    for (size_t i = parser->anchor_count; i-- > 0;)
        if (strcmp(parser->anchors[i].name, name) == 0)
            return copy_fits(parser, parser->anchors[i].node, depth) ? node_copy(parser->anchors[i].node)
                                                                     : NULL;

    struct error err;
    error_format(&err, "no anchor is named %s; quote a value that begins with *", format_quoted(name).string);
    return give_up(parser, current_line(parser), err.message);
}

/* A key gives its value a type, so the standard tags add nothing. Any other asks for something that is not
 * done. PyYAML writes a tuple with a tag of its own. */
static bool check_tag(struct parser *parser, const yaml_char_t *tag)
{
    static const char *const allowed[] = {
        [YAML_SCALAR_EVENT] = STANDARD_TAG "@(str|int|float|bool|null)",
        [YAML_SEQUENCE_START_EVENT] = STANDARD_TAG "@(seq|python/tuple)",
        [YAML_MAPPING_START_EVENT] = STANDARD_TAG "map",
    };
    const char *name = (const char *)tag;
    if (!name || fnmatch(allowed[parser->event.type], name, FNM_EXTMATCH) == 0)
        return true;

    bool is_standard = strncmp(name, STANDARD_TAG, strlen(STANDARD_TAG)) == 0;
    struct error err;
    error_format(
        &err, "the YAML tag %s%.80s is not supported; write the value itself, in quotes if it begins with !",
        is_standard ? "!!" : "", name + (is_standard ? strlen(STANDARD_TAG) : 0));
    give_up(parser, current_line(parser), err.message);
    return false;
}

static bool has_tag(const yaml_event_t *scalar, const char *tag)
{
    return scalar->data.scalar.tag && strcmp((const char *)scalar->data.scalar.tag, tag) == 0;
}

/* Neither quotes nor a tag make it mere text. */
static bool is_plain(const yaml_event_t *scalar)
{
    return scalar->data.scalar.style == YAML_PLAIN_SCALAR_STYLE && !has_tag(scalar, YAML_STR_TAG);
}

static struct node *read_scalar(struct parser *parser)
{
    static const char *const nulls[] = {"", "~", "null", "Null", "NULL"};
    const char *text = (const char *)parser->event.data.scalar.value;
    if (strlen(text) != parser->event.data.scalar.length)
        return give_up(parser, current_line(parser), "a value holds a NUL character");

    bool may_be_null = is_plain(&parser->event) || has_tag(&parser->event, YAML_NULL_TAG);
    for (size_t i = 0; may_be_null && i < COUNT_OF(nulls); i++)
        if (strcmp(text, nulls[i]) == 0)
            return node_create(NODE_NULL, current_line(parser));

    struct node *node = node_create(NODE_SCALAR, current_line(parser));
    node->text = string_copy(text);
    return node;
}

static struct node *read_node(struct parser *parser, int depth);

/* Reads the value at the current event into `parent`, under `name`. */
static bool read_child(struct parser *parser, struct node *parent, const char *name, int line, int depth)
{
    size_t outer = parser->key.length;
    text_printf(&parser->key, "%s%s", outer ? "." : "", name);

    struct node *child = read_node(parser, depth + 1);
    struct node **earlier = parent->kind == NODE_MAP ? node_slot(parent, name, strlen(name)) : NULL;
    if (child && earlier) {
        if (parser->from_command)
            diagnostics_add_at(parser->diagnostics, line, parser->key.data, "repeated key");
        else
            diagnostics_add_at(parser->diagnostics, line, parser->key.data,
                               "repeated key; it is first set on line %d", (*earlier)->line);
        node_adopt(parser->discarded, NULL, child);
    } else if (child) {
        child->line = line;
        node_adopt(parent, parent->kind == NODE_MAP ? name : NULL, child);
    }

    text_truncate(&parser->key, outer);
    return child != NULL;
}

/* The value of `<<` is a map, or a list of maps. Each goes into `merged`, which borrows it. */
static bool read_merge(struct parser *parser, struct node *merged, int line, int depth)
{
    struct node *value = advance(parser) ? read_node(parser, depth + 1) : NULL;
    if (!value)
        return false;

    node_adopt(parser->discarded, NULL, value);
    if (merged->count > 0)
        return give_up(parser, line, "a map has one merge key; merge several with <<: [*first, *second]");
    for (size_t i = 0; i < (value->kind == NODE_LIST ? value->count : 1); i++) {
        struct node *map = value->kind == NODE_LIST ? value->children[i] : value;
        if (map->kind != NODE_MAP)
            return give_up(parser, line, "the merge key << takes a map, or a list of maps");
        *APPEND(merged->children, merged->count) = map;
    }
    return true;
}

/* The map's own keys win, and then those of the earlier map. */
static void apply_merge(struct node *map, const struct node *merged)
{
    for (size_t i = 0; i < merged->count; i++) {
        for (size_t j = 0; j < merged->children[i]->count; j++) {
            const struct node *entry = merged->children[i]->children[j];
            if (!node_slot(map, entry->name, strlen(entry->name)))
                node_adopt(map, entry->name, node_copy(entry));
        }
    }
}

static bool read_entry(struct parser *parser, struct node *parent, struct node *merged, int depth)
{
    const yaml_event_t *event = &parser->event;
    int line = current_line(parser);
    if (parent->kind == NODE_MAP) {
        if (event->type != YAML_SCALAR_EVENT)
            return give_up(parser, line, "a key must be a single word");
        if (is_plain(event) && strcmp((const char *)event->data.scalar.value, "<<") == 0)
            return read_merge(parser, merged, line, depth);
        if (!check_tag(parser, event->data.scalar.tag))
            return false;
    }

    char *name = parent->kind == NODE_MAP ? string_copy((const char *)event->data.scalar.value)
                                          : string_format("%zu", parent->count);
    bool good =
        (parent->kind == NODE_LIST || advance(parser)) && read_child(parser, parent, name, line, depth);
    free(name);
    return good;
}

static struct node *read_collection(struct parser *parser, enum node_kind kind, int depth)
{
    yaml_event_type_t end = kind == NODE_MAP ? YAML_MAPPING_END_EVENT : YAML_SEQUENCE_END_EVENT;
    struct node *node = node_create(kind, current_line(parser)), merged = {.kind = NODE_LIST};
    bool good;
    while ((good = advance(parser)) && parser->event.type != end)
        if (!(good = read_entry(parser, node, &merged, depth)))
            break;

    if (good)
        apply_merge(node, &merged);
    else
        node_destroy(node);
    free(merged.children);
    return good ? node : NULL;
}

static struct node *read_node(struct parser *parser, int depth)
{
    const yaml_event_t *event = &parser->event;
    if (event->type == YAML_ALIAS_EVENT)
        return read_alias(parser, depth);
    if (!fits(parser, depth))
        return NULL;

    bool scalar = event->type == YAML_SCALAR_EVENT, map = event->type == YAML_MAPPING_START_EVENT;
    if (!check_tag(parser, scalar ? event->data.scalar.tag
                           : map  ? event->data.mapping_start.tag
                                  : event->data.sequence_start.tag))
        return NULL;

    const yaml_char_t *label = scalar ? event->data.scalar.anchor
                               : map  ? event->data.mapping_start.anchor
                                      : event->data.sequence_start.anchor;
    char *anchor = label ? string_copy((const char *)label) : NULL;

    struct node *node =
        scalar ? read_scalar(parser) : read_collection(parser, map ? NODE_MAP : NODE_LIST, depth);
    if (node && anchor)
        *APPEND(parser->anchors, parser->anchor_count) = (struct anchor){anchor, node};
    else
        free(anchor);
    return node;
}

/* Empty documents, such as a stray "---" leaves, do not count. */
static struct node *read_stream(struct parser *parser)
{
    struct node *root = node_create(NODE_NULL, line_at(parser, 0));
    while (advance(parser)) {
        if (parser->event.type == YAML_STREAM_END_EVENT)
            return root;
        if (parser->event.type != YAML_DOCUMENT_START_EVENT)
            continue;

        struct node *document = advance(parser) ? read_node(parser, 1) : NULL;
        if (!document)
            break;
        bool first = root->kind == NODE_NULL;
        node_adopt(parser->discarded, NULL, first ? root : document);
        if (first) {
            root = document;
        } else if (document->kind != NODE_NULL) {
            give_up(parser, document->line, "a second YAML document begins here, and a job file has one");
            break;
        }
    }
    node_destroy(root);
    return NULL;
}

/* `key` is NULL for a file. */
static struct node *parse(const char *bytes, size_t size, const char *key, struct diagnostics *diagnostics)
{
    struct parser parser = {
        .bytes = bytes, .size = size, .from_command = key != NULL, .diagnostics = diagnostics};
    text_printf(&parser.key, "%s", key ? key : "");
    if (!yaml_parser_initialize(&parser.yaml)) {
        text_free(&parser.key);
        return give_up(&parser, 0, "out of memory");
    }
    parser.discarded = node_create(NODE_LIST, 0);
    yaml_parser_set_input_string(&parser.yaml, (const unsigned char *)bytes, size);

    struct node *root = read_stream(&parser);

    for (size_t i = 0; i < parser.anchor_count; i++)
        free(parser.anchors[i].name);
    free(parser.anchors);
    node_destroy(parser.discarded);
    text_free(&parser.key);
    yaml_event_delete(&parser.event);
    yaml_parser_delete(&parser.yaml);
    return root;
}

struct node *document_parse(const char *bytes, size_t size, struct diagnostics *diagnostics)
{
    return parse(bytes, size, NULL, diagnostics);
}

/* Makes the maps that lead to `key`, and returns where its value goes. */
static struct node **make_slot(struct node *parent, const char *key, struct diagnostics *diagnostics)
{
    const char *part = key;
    for (int depth = 1; depth < DOCUMENT_MAX_DEPTH; depth++) {
        size_t length = strcspn(part, ".");
        if (parent->kind == NODE_NULL)
            parent->kind = NODE_MAP;
        if (length > 0 && parent->kind == NODE_MAP && !node_slot(parent, part, length)) {
            char *name = string_format("%.*s", (int)length, part);
            node_adopt(parent, name, node_create(NODE_NULL, LINE_COMMAND));
            free(name);
        }

        struct node **slot = node_slot(parent, part, length);
        if (!slot) {
            diagnostics_add_at(diagnostics, LINE_COMMAND, key, "there is no '%.*s' in %s", (int)length, part,
                               node_describe(parent));
            return NULL;
        }
        if (part[length] == '\0')
            return slot;
        parent = *slot;
        part += length + 1;
    }
    diagnostics_add_at(diagnostics, LINE_COMMAND, key, "nested deeper than the limit of %d levels",
                       DOCUMENT_MAX_DEPTH);
    return NULL;
}

void document_set(struct node *root, const char *setting, struct diagnostics *diagnostics)
{
    const char *equals = strchr(setting, '=');
    if (!equals || equals == setting) {
        diagnostics_add_at(diagnostics, LINE_COMMAND, "", "expected KEY=VALUE, found %s",
                           format_quoted(setting).string);
        return;
    }

    char *key = string_format("%.*s", (int)(equals - setting), setting);
    struct node *value = parse(equals + 1, strlen(equals + 1), key, diagnostics);
    struct node **slot = value ? make_slot(root, key, diagnostics) : NULL;
    if (slot) {
        value->name = (*slot)->name;
        (*slot)->name = NULL;
        node_destroy(*slot);
        *slot = value;
    } else {
        node_destroy(value);
    }
    free(key);
}
