#include "worker/data/schema.h"

#include "base/memory.h"

#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { SCHEMA_FORMAT = 1 };

size_t schema_meet(struct schema *schema, const char *name, double number)
{
    const json_t *place = json_object_get(schema->places, name);
    if (place)
        return (size_t)json_integer_value(place);

    if (!schema->places)
        schema->places = json_object();
    json_object_set_new_nocheck(schema->places, name, json_integer((json_int_t)schema->label_count));
    *APPEND(schema->labels, schema->label_count) = (struct label){string_copy(name), number, -1};
    return schema->label_count - 1;
}

/* Numbers come first, by their values. */
static int compare_labels(const void *a, const void *b)
{
    const struct label *left = *(struct label *const *)a, *right = *(struct label *const *)b;
    if (!isnan(left->number) != !isnan(right->number))
        return isnan(left->number) ? 1 : -1;
    return isnan(left->number) ? strcmp(left->name, right->name)
                               : (left->number > right->number) - (left->number < right->number);
}

void schema_settle(struct schema *schema, size_t classes)
{
    size_t count = schema->label_count - schema->settled;
    if (count == 0)
        return;

    bool *is_taken = memory_new(classes + schema->label_count, sizeof *is_taken), are_classes = true;
    struct label **fresh = memory_new(count, sizeof(struct label *));
    for (size_t i = 0; i < schema->label_count; i++) {
        struct label *label = &schema->labels[i];
        are_classes &=
            label->number >= 0 && label->number < (double)classes && label->number == floor(label->number);
        if (i >= schema->settled) {
            fresh[i - schema->settled] = label;
        } else {
            are_classes &= label->number == label->class;
            is_taken[label->class] = true;
        }
    }

    qsort(fresh, count, sizeof(struct label *), compare_labels);
    int32_t next = 0;
    for (size_t i = 0; i < count; i++) {
        while (is_taken[next])
            next++;
        fresh[i]->class = are_classes ? (int32_t)fresh[i]->number : next++;
    }
    schema->settled = schema->label_count;
    free(fresh);
    free(is_taken);
}

const char *schema_label_of(const struct schema *schema, int32_t class)
{
    for (size_t i = 0; i < schema->settled; i++)
        if (schema->labels[i].class == class)
            return schema->labels[i].name;
    return NULL;
}

void schema_write(const struct schema *schema, struct text *out)
{
    json_t *columns = json_array(), *classes = json_object();
    for (size_t i = 0; i < schema->columns.count; i++)
        json_array_append_new(columns, json_string(schema->columns.items[i]));
    for (size_t i = 0; i < schema->settled; i++)
        json_object_set_new(classes, schema->labels[i].name, json_integer(schema->labels[i].class));

    json_t *root =
        json_pack("{s:i, s:o, s:o}", "format", SCHEMA_FORMAT, "inputs", columns, "classes", classes);
    char *json = json_dumps(root, JSON_INDENT(2) | JSON_SORT_KEYS);
    text_printf(out, "%s\n", json);
    free(json);
    json_decref(root);
}

static bool read_json(struct schema *schema, json_t *root, size_t classes)
{
    json_t *columns = json_object_get(root, "inputs"), *labels = json_object_get(root, "classes");
    for (size_t i = 0; json_is_string(json_array_get(columns, i)); i++)
        strings_add(&schema->columns, string_copy(json_string_value(json_array_get(columns, i))));

    for (void *at = json_object_iter(labels); at; at = json_object_iter_next(labels, at)) {
        const char *name = json_object_iter_key(at);
        json_int_t class = json_integer_value(json_object_iter_value(at));
        if (class < 0 || (size_t) class >= classes)
            return false;

        char *end;
        double number = strtod(name, &end);
        size_t place = schema_meet(schema, name, *end ? NAN : number);
        schema->labels[place].class = (int32_t) class;
    }
    schema->settled = schema->label_count;
    return json_is_object(labels) && schema->columns.count > 0 &&
           schema->columns.count == json_array_size(columns);
}

enum status schema_read(struct schema *schema, const char *path, size_t classes, struct error *err)
{
    json_t *root = json_load_file(path, 0, NULL);
    json_int_t format = json_integer_value(json_object_get(root, "format"));
    bool good = format == SCHEMA_FORMAT && read_json(schema, root, classes);
    json_decref(root);

    if (format > SCHEMA_FORMAT)
        return error_set(err, STATUS_INVALID, "%s has the format %lld, and this troupe reads up to %d", path,
                         format, SCHEMA_FORMAT);
    return good ? STATUS_OK
                : error_set(err, STATUS_INVALID, "%s does not describe this model's columns and classes",
                            path);
}

void schema_free(struct schema *schema)
{
    for (size_t i = 0; i < schema->label_count; i++)
        free(schema->labels[i].name);
    free(schema->labels);
    json_decref(schema->places);
    strings_free(&schema->columns);
    *schema = (struct schema){0};
}
