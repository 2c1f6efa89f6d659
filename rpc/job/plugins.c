/* The `model` and `callbacks` keys. Options are kept as text: only the plugin knows their types. */
#include "base/memory.h"
#include "rpc/job/values.h"
#include "rpc/proto/job.pb-c.h"
#include "rpc/proto/message.h"

#include <stdlib.h>
#include <string.h>

static void read_location(const struct key_reader *reader, const char *key, const struct node *node,
                          PluginSpec *spec)
{
    const char *text = value_scalar(reader, key, node, "a plugin's name or a path");
    if (!text)
        return;

    size_t length = strlen(text);
    bool is_path = strchr(text, '/') || (length > 3 && strcmp(text + length - 3, ".so") == 0);
    char *location = is_path ? value_path(reader, key, node) : string_copy(text);
    if (location)
        spec->plugin = location;
}

static void read_option(const struct key_reader *reader, const char *key, const struct node *node,
                        PluginSpec *spec)
{
    OptionSpec *option = *APPEND(spec->options, spec->n_options) = message_create(&option_spec__descriptor);
    option->name = string_copy(node->name);
    option->is_list = node->kind == NODE_LIST;

    for (size_t i = 0; i < (node->kind == NODE_SCALAR ? 1 : node->count); i++) {
        const struct node *item = option->is_list ? node->children[i] : node;
        const char *text = value_scalar(reader, key, item, "a value or a list of values");
        if (text)
            *APPEND(option->values, option->n_values) = string_copy(text);
    }
}

static PluginSpec *read_plugin(const struct key_reader *reader, const char *key, const struct node *node,
                               bool has_weights)
{
    PluginSpec *spec = message_create(&plugin_spec__descriptor);
    if (node->kind != NODE_MAP) {
        read_location(reader, key, node, spec);
        return spec;
    }

    for (size_t i = 0; i < node->count; i++) {
        const struct node *child = node->children[i];
        bool is_location = strcmp(child->name, "plugin") == 0;
        bool is_weights = has_weights && strcmp(child->name, "weights") == 0;
        if (child->kind == NODE_NULL && (is_location || is_weights))
            continue;

        char *inner = string_format("%s.%s", key, child->name);
        if (is_location) {
            read_location(reader, inner, child, spec);
        } else if (is_weights) {
            char *path = value_path(reader, inner, child);
            spec->weights = path ? path : spec->weights;
        } else {
            read_option(reader, inner, child, spec);
        }
        free(inner);
    }

    if (!node_find(node, "plugin")) {
        char *inner = string_format("%s.plugin", key);
        diagnostics_add(reader->diagnostics, inner, "is required: a plugin's name or a path");
        free(inner);
    }
    return spec;
}

static void write_plugin(const PluginSpec *spec, struct text *out)
{
    text_printf(out, "{plugin: ");
    value_write_string(spec->plugin, out);
    for (size_t i = 0; i < spec->n_options; i++) {
        const OptionSpec *option = spec->options[i];
        text_printf(out, ", ");
        value_write_string(option->name, out);
        text_printf(out, ": ");
        if (option->is_list)
            value_write_strings(option->values, option->n_values, out);
        else if (option->n_values > 0)
            value_write_string(option->values[0], out);
        else
            text_printf(out, "null");
    }
    if (*spec->weights) {
        text_printf(out, ", weights: ");
        value_write_string(spec->weights, out);
    }
    text_printf(out, "}");
}

static void read_model(const struct key_reader *reader, const struct key *key, const struct node *node,
                       struct field field)
{
    *(PluginSpec **)field.value = read_plugin(reader, key->name, node, true);
}

static void write_model(const struct key *key, struct field field, struct text *out)
{
    (void)key;
    if (*(PluginSpec **)field.value)
        write_plugin(*(PluginSpec **)field.value, out);
}

static struct short_string describe_model(const struct key *key)
{
    (void)key;
    return (struct short_string){"{plugin, weights, ...}"};
}

const struct key_type key_model = {read_model, write_model, describe_model};

static struct short_string describe_callbacks(const struct key *key)
{
    (void)key;
    return (struct short_string){"a list of {plugin, ...}"};
}

static void read_callbacks(const struct key_reader *reader, const struct key *key, const struct node *node,
                           struct field field)
{
    if (node->kind != NODE_LIST) {
        diagnostics_add(reader->diagnostics, key->name, "expected %s, found %s",
                        describe_callbacks(key).string, node_describe(node));
        return;
    }

    PluginSpec ***specs = field.value;
    for (size_t i = 0; i < node->count; i++) {
        char *inner = string_format("%s.%zu", key->name, i);
        PluginSpec *spec = read_plugin(reader, inner, node->children[i], false);
        *APPEND(*specs, *field.count) = spec;
        free(inner);
    }
}

static void write_callbacks(const struct key *key, struct field field, struct text *out)
{
    (void)key;
    for (size_t i = 0; i < *field.count; i++) {
        text_printf(out, "%s", i == 0 ? "[" : ", ");
        write_plugin((*(PluginSpec ***)field.value)[i], out);
        text_printf(out, "%s", i + 1 == *field.count ? "]" : "");
    }
}

const struct key_type key_callbacks = {read_callbacks, write_callbacks, describe_callbacks};
