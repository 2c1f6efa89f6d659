#include "worker/data/table/schema.h"

#include "base/memory.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

struct column *schema_add_column(struct schema *schema, const char *name, bool is_categorical)
{
    struct column *column = APPEND(schema->columns, schema->column_count);
    *column = (struct column){.name = name_normalize(name), .mean = NAN};
    column->categories = is_categorical ? memory_new(1, sizeof *column->categories) : NULL;
    return column;
}

void schema_freeze(struct schema *schema, size_t classes)
{
    for (size_t i = 0; schema->is_learning && i < schema->column_count; i++) {
        struct column *column = &schema->columns[i];
        if (column->categories)
            vocabulary_freeze(column->categories, 0);
        else
            column->mean = column->count > 0 ? (float)(column->sum / (double)column->count) : 0;
    }
    schema->is_learning = false;
    vocabulary_freeze(&schema->labels, classes);
}

static size_t inputs_of(const struct column *column)
{
    return column->categories ? column->categories->count : 1 + (size_t)column->has_missing;
}

size_t schema_inputs(const struct schema *schema)
{
    size_t inputs = 0;
    for (size_t i = 0; i < schema->column_count; i++)
        inputs += inputs_of(&schema->columns[i]);
    return inputs;
}

bool schema_expects_empty_rows(const struct schema *schema)
{
    for (const struct column *column = schema->columns; column < schema->columns + schema->column_count;
         column++)
        if (column->categories ? vocabulary_find(column->categories, "") == NAME_ABSENT
                               : !column->has_missing)
            return false;
    return true;
}

void schema_describe(const struct schema *schema, struct text *out)
{
    enum { MAX_NAMED = 12 };
    size_t count = schema->column_count, named = 0;
    text_printf(out, "%zu columns, from %s to %s, make %zu inputs", count,
                format_quoted(schema->columns[0].name).string,
                format_quoted(schema->columns[count - 1].name).string, schema_inputs(schema));

    for (const struct column *column = schema->columns; column < schema->columns + count; column++) {
        if ((!column->categories && !column->has_missing) || ++named > MAX_NAMED)
            continue;
        text_printf(out, "%s%s takes %zu, %s", named == 1 ? " (" : "; ", format_quoted(column->name).string,
                    inputs_of(column), column->categories ? "one for each category" : "as some are missing");
    }
    text_printf(out, "%s%s%s", named > MAX_NAMED ? "; and so on" : "", named > 0 ? ")" : "",
                text_string(&schema->left_out));
}

void schema_encode(const struct schema *schema, const float *row, float *inputs)
{
    for (size_t i = 0; i < schema->column_count; i++) {
        const struct column *column = &schema->columns[i];
        bool is_missing = isnan(row[i]);
        if (column->categories) {
            memset(inputs, 0, column->categories->count * sizeof *inputs);
            if (!is_missing)
                inputs[column->categories->terms[(size_t)row[i]].index] = 1;
        } else {
            inputs[0] = is_missing ? column->mean : row[i];
            if (column->has_missing)
                inputs[1] = is_missing;
        }
        inputs += inputs_of(column);
    }
}

static uint64_t digest_name(const char *name, uint64_t seed)
{
    char *folded = name_fold(name);
    uint64_t digest = XXH3_64bits_withSeed(folded, strlen(folded), seed);
    free(folded);
    return digest;
}

/* A sum, since the order in which terms were met means nothing. A number that is its own index is left out:
 * it has that meaning whether or not a table has it. */
static uint64_t digest_terms(const struct vocabulary *vocabulary)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < vocabulary->count; i++) {
        const struct term *term = &vocabulary->terms[i];
        sum += term->number == term->index ? 0 : digest_name(term->name, (uint64_t)term->index);
    }
    return sum;
}

uint64_t schema_digest_inputs(const struct schema *schema)
{
    uint64_t digest = 0;
    for (size_t i = 0; i < schema->column_count; i++) {
        const struct column *column = &schema->columns[i];
        digest += inputs_of(column) + (column->categories ? digest_terms(column->categories) : 0);
        digest = digest_name(column->name, digest);
    }
    return digest;
}

uint64_t schema_digest_classes(const struct schema *schema)
{
    return digest_terms(&schema->labels);
}

void schema_free(struct schema *schema)
{
    for (size_t i = 0; i < schema->column_count; i++) {
        struct column *column = &schema->columns[i];
        if (column->categories)
            vocabulary_free(column->categories);
        free(column->categories);
        free(column->name);
    }
    free(schema->columns);
    free(schema->label);
    vocabulary_free(&schema->labels);
    strings_free(&schema->missing_markers);
    text_free(&schema->left_out);
    *schema = (struct schema){0};
}
