/* A schema's stored form, which docs/tables.md describes. Version 1 has only `inputs` and `classes`, and
 * there `classes` leads from a label to its number. */
#include "base/memory.h"
#include "base/scalar.h"
#include "worker/data/table/schema.h"

#include <float.h>
#include <jansson.h>
#include <math.h>
#include <string.h>

enum { SCHEMA_FORMAT = 2 };

/* Their names, in the order of their inputs. */
static json_t *write_categories(const struct vocabulary *categories)
{
    json_t *names = json_array();
    for (size_t i = 0; i < categories->count; i++)
        json_array_append_new(names, json_null());
    for (size_t i = 0; i < categories->count; i++)
        json_array_set_new(names, (size_t)categories->terms[i].index, json_string(categories->terms[i].name));
    return names;
}

char *schema_to_json(const struct schema *schema, bool is_indented)
{
    json_t *inputs = json_array(), *means = json_array(), *flagged = json_array(), *markers = json_array();
    json_t *categories = json_object(), *classes = json_object();
    for (size_t i = 0; i < schema->column_count; i++) {
        const struct column *column = &schema->columns[i];
        json_array_append_new(inputs, json_string(column->name));
        json_array_append_new(means, isnan(column->mean) ? json_null() : json_real(column->mean));
        if (column->categories)
            json_object_set_new(categories, column->name, write_categories(column->categories));
        if (column->has_missing)
            json_array_append_new(flagged, json_string(column->name));
    }
    for (size_t i = 0; i < schema->labels.frozen; i++)
        json_object_set_new(classes, format_number(schema->labels.terms[i].index).string,
                            json_string(schema->labels.terms[i].name));
    for (size_t i = 0; i < schema->missing_markers.count; i++)
        json_array_append_new(markers, json_string(schema->missing_markers.items[i]));

    struct notation notation = schema->notation;
    json_t *root = json_pack("{s:i, s:o, s:o, s:o, s:o, s:o, s:s?, s:b, s:s?, s:o}", "format", SCHEMA_FORMAT,
                             "inputs", inputs, "means", means, "categories", categories, "missing_indicators",
                             flagged, "missing_markers", markers, "decimal",
                             !notation.mark         ? NULL
                             : notation.mark == '.' ? "point"
                                                    : "comma",
                             "thousands", notation.is_grouped, "label", schema->label, "classes", classes);
    char *json = json_dumps(root, JSON_SORT_KEYS | JSON_REAL_PRECISION(FLT_DECIMAL_DIG) |
                                      (is_indented ? JSON_INDENT(2) : JSON_COMPACT));
    json_decref(root);
    return memory_require(json);
}

/* NULL if it is not a string, or is past the end. */
static const char *string_at(const json_t *list, size_t index)
{
    return json_string_value(json_array_get(list, index));
}

static void add_frozen(struct vocabulary *vocabulary, const char *name, size_t index)
{
    size_t place = vocabulary_add(vocabulary, name);
    vocabulary->terms[place].index = (int32_t)index;
    vocabulary->frozen = vocabulary->count;
}

static bool read_columns(struct schema *schema, const json_t *root)
{
    const json_t *inputs = json_object_get(root, "inputs"), *means = json_object_get(root, "means");
    const json_t *flagged = json_object_get(root, "missing_indicators");
    size_t flag_count = 0;
    for (size_t i = 0; string_at(inputs, i); i++) {
        const json_t *categories = json_object_get(json_object_get(root, "categories"), string_at(inputs, i));
        struct column *column = schema_add_column(schema, string_at(inputs, i), categories != NULL);
        for (size_t j = 0; column->categories && string_at(categories, j); j++)
            add_frozen(column->categories, string_at(categories, j), j);

        if (json_is_number(json_array_get(means, i)))
            column->mean = (float)json_number_value(json_array_get(means, i));
        column->has_missing = json_equal(json_array_get(flagged, flag_count), json_array_get(inputs, i));
        flag_count += column->has_missing;
    }
    return schema->column_count > 0 && schema->column_count == json_array_size(inputs) &&
           flag_count == json_array_size(flagged);
}

static bool read_classes(struct vocabulary *labels, json_t *classes, json_int_t format, size_t outputs)
{
    for (void *at = json_object_iter(classes); at; at = json_object_iter_next(classes, at)) {
        const char *key = json_object_iter_key(at);
        const json_t *value = json_object_iter_value(at);
        const char *name = format == 1 ? key : json_string_value(value);
        int64_t class = json_is_integer(value) ? json_integer_value(value) : -1;
        if (format > 1)
            scalar_integer(key, 0, INT32_MAX, &class, &(struct error){0});
        if (!name || (size_t) class >= outputs)
            return false;
        add_frozen(labels, name, (size_t) class);
    }
    return json_is_object(classes);
}

static void read_conventions(struct schema *schema, const json_t *root)
{
    const char *label = json_string_value(json_object_get(root, "label"));
    schema->label = label ? string_copy(label) : NULL;

    const char *mark = json_string_value(json_object_get(root, "decimal"));
    if (mark)
        schema->notation = (struct notation){strcmp(mark, "comma") == 0 ? ',' : '.',
                                             .is_grouped = json_is_true(json_object_get(root, "thousands"))};

    const json_t *markers = json_object_get(root, "missing_markers");
    for (size_t i = 0; string_at(markers, i); i++)
        strings_add(&schema->missing_markers, string_copy(string_at(markers, i)));
}

enum status schema_from_json(struct schema *schema, struct mapping json, size_t outputs, struct error *err)
{
    json_t *root = json_loadb((const char *)json.bytes, json.size, 0, NULL);
    json_int_t format = json_integer_value(json_object_get(root, "format"));
    bool good = format >= 1 && format <= SCHEMA_FORMAT && read_columns(schema, root) &&
                read_classes(&schema->labels, json_object_get(root, "classes"), format, outputs);
    read_conventions(schema, root);
    json_decref(root);
    if (good)
        return STATUS_OK;

    schema_free(schema);
    return format > SCHEMA_FORMAT
               ? error_set(err, STATUS_INVALID, "has the format %lld, and this troupe reads up to %d", format,
                           SCHEMA_FORMAT)
               : error_set(err, STATUS_INVALID, "does not describe this model's columns and classes");
}
