#include "worker/data/table.h"

#include "base/memory.h"
#include "base/spelling.h"
#include "base/string_map.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_TITLE_ROWS = 100 };

/* The header is the first of the widest rows, and one that has the `known` name beats any that has not. */
static size_t merit_of(const struct csv *csv, const char *known)
{
    size_t named = 0;
    bool has_known = false;
    for (size_t i = 0; i < csv->count; i++) {
        named += *csv_cell(csv, i) != '\0';
        has_known |= *known && strcasecmp(csv_cell(csv, i), known) == 0;
    }
    return named + (has_known && named > 1 ? SIZE_MAX / 2 : 0);
}

static void find_header(struct table *table, const char *known)
{
    size_t best = 0;
    for (const char *delimiter = "\t;|,"; *delimiter; delimiter++) {
        struct csv csv;
        csv_start(&csv, table->text, *delimiter);
        for (size_t row = 0; row < MOST_TITLE_ROWS && csv_next(&csv); row++) {
            size_t merit = merit_of(&csv, known);
            if (merit > best) {
                best = merit;
                table->delimiter = *delimiter;
                table->header_line = csv.line;
            }
        }
        csv_stop(&csv);
    }
}

void table_start(const struct table *table, struct csv *csv)
{
    csv_start(csv, table->text, table->delimiter);
    while (csv_next(csv) && csv->line < table->header_line)
        continue;
}

/* The header's columns by name: as they are written, and then in lower case. */
struct header_index {
    struct string_map spellings[2];
};

struct namesakes {
    size_t count, column;
};

static char *respell(const char *name, size_t spelling)
{
    char *copy = string_copy(name);
    for (char *c = copy; spelling > 0 && *c; c++)
        *c = (char)tolower((unsigned char)*c);
    return copy;
}

static void index_column(struct header_index *index, const char *name, size_t column)
{
    for (size_t i = 0; i < COUNT_OF(index->spellings); i++) {
        char *key = respell(name, i);
        struct map_item *item = string_map_put(&index->spellings[i], key);
        struct namesakes *found = item->value = item->value ? item->value : memory_new(1, sizeof *found);
        *found = (struct namesakes){found->count + 1, column};
        free(key);
    }
}

/* Letter case matters only between columns that differ in nothing else. */
static enum status find_column(const struct table *table, const struct header_index *index, const char *name,
                               size_t *out, struct error *err)
{
    for (size_t i = 0; i < COUNT_OF(index->spellings); i++) {
        char *key = respell(name, i);
        const struct namesakes *found = string_map_get(&index->spellings[i], key);
        free(key);
        if (!found)
            continue;
        *out = found->column;
        return found->count == 1 ? STATUS_OK
                                 : error_set(err, STATUS_INVALID, "line %zu: %zu columns are named %s",
                                             table->header_line, found->count, phrase_quoted(name).string);
    }

    struct spelling spelling = {.typed = name};
    for (size_t i = 0; i < table->names.count && i < 50; i++)
        spelling_offer(&spelling, table->names.items[i]);
    error_format(err, "has no column %s", phrase_quoted(name).string);
    spelling_advise(&spelling, "the header seems to be", err);
    return STATUS_INVALID;
}

/* Data frames save their index with no name, and give it this one when they read it back. */
static bool is_input(const struct table *table, size_t column)
{
    const char *name = table->names.items[column];
    return column != table->label && *name && strcmp(name, "Unnamed: 0") != 0;
}

enum status table_find(struct mapping text, const char *label, struct schema *schema, struct table *out,
                       struct error *err)
{
    *out = (struct table){.text = text, .label = SIZE_MAX};
    find_header(out, *label || schema->columns.count == 0 ? label : schema->columns.items[0]);
    if (!out->delimiter)
        return error_set(err, STATUS_INVALID, "is empty");

    struct csv csv;
    struct header_index index = {0};
    table_start(out, &csv);
    for (size_t i = 0; i < csv.count; i++) {
        strings_add(&out->names, string_copy(csv_cell(&csv, i)));
        index_column(&index, csv_cell(&csv, i), i);
    }
    csv_stop(&csv);

    enum status status = *label ? find_column(out, &index, label, &out->label, err) : STATUS_OK;
    bool is_first = schema->columns.count == 0;
    for (size_t i = 0; status == STATUS_OK && is_first && i < out->names.count; i++)
        if (is_input(out, i))
            strings_add(&schema->columns, string_copy(out->names.items[i]));

    out->inputs = memory_new(schema->columns.count, sizeof *out->inputs);
    for (size_t i = 0; status == STATUS_OK && i < schema->columns.count; i++)
        status = find_column(out, &index, schema->columns.items[i], &out->inputs[i], err);
    for (size_t i = 0; i < COUNT_OF(index.spellings); i++)
        string_map_free(&index.spellings[i], free);
    return status;
}

void table_free(struct table *table)
{
    strings_free(&table->names);
    free(table->inputs);
}
