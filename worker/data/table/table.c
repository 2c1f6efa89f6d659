#include "worker/data/table/table.h"

#include "base/memory.h"
#include "base/spelling.h"
#include "worker/data/table/numeric_header.h"
#include "worker/data/table/value.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

/* Columns */

static void index_folded_names(struct table *table)
{
    for (size_t i = 0; i < table->names.count; i++) {
        char *folded = name_fold(table->names.items[i]);
        name_index_add(&table->by_folded_name, name_skip_comment_sign(folded), i);
        free(folded);
    }
}

static size_t find_folded(struct table *table, const char *name)
{
    if (!table->by_folded_name.places) /* few tables need them */
        index_folded_names(table);

    char *folded = name_fold(name);
    const char *bare = name_skip_comment_sign(folded);
    size_t column = *bare ? name_index_find(&table->by_folded_name, bare) : NAME_ABSENT;
    free(folded);
    return column;
}

static size_t find(struct table *table, const char *name)
{
    size_t column = name_index_find(&table->by_name, name);
    return column == NAME_ABSENT ? find_folded(table, name) : column;
}

enum status table_find_column(struct table *table, const char *name, size_t *out, struct error *err)
{
    *out = find(table, name);
    if (*out == NAME_REPEATED)
        return error_set(err, STATUS_INVALID,
                         "line %zu: several columns are named %s; give each its own name",
                         table->layout.header.line, format_quoted(name).string);
    if (*out != NAME_ABSENT)
        return STATUS_OK;

    struct spelling spelling = {.typed = name};
    for (size_t i = 0; i < table->names.count && i < 50; i++)
        spelling_offer(&spelling, table->names.items[i]);
    error_format(err, "has no column %s", format_quoted(name).string);
    spelling_advise(&spelling, table->has_header ? "the header seems to be" : "with no header they are", err);
    if (table->has_header && *name && !name[strspn(name, "0123456789")])
        error_advise(err, "if there is no header, set %s.header=false", table->key);
    else if (table->names.count == 1)
        error_advise(err, "%s.delimiter can say what sets the cells apart", table->key);
    return STATUS_INVALID;
}

/* The header */

/* With no header and no label, a table has just the inputs of a trained model, in their order. */
static bool has_only_inputs(const struct table *table, const struct schema *schema)
{
    return !table->has_header && !*table->spec->label && schema->column_count > 0 && !schema->is_by_position;
}

static void read_names(struct table *table, const struct schema *schema)
{
    struct csv csv;
    csv_start(&csv, table->file.view, table->layout.delimiter);
    csv_skip_to_line(&csv, table->layout.header.line);
    bool has_comment_sign =
        table->has_header && layout_is_comment_cell(&table->layout, csv_cell_string(&csv, csv.cells[0]));

    for (size_t i = has_comment_sign; i < (table->has_header ? csv.filled : csv.width); i++) {
        char *name = table->has_header                ? name_normalize(csv_cell_string(&csv, csv.cells[i]))
                     : has_only_inputs(table, schema) ? string_copy(schema->columns[i].name)
                                                      : string_format("%zu", i);
        name_index_add(&table->by_name, name, table->names.count);
        strings_add(&table->names, name);
    }
    csv_stop(&csv);
}

static bool has_all_columns(struct table *table, const struct schema *schema)
{
    for (size_t i = 0; i < schema->column_count; i++)
        if (find(table, schema->columns[i].name) == NAME_ABSENT)
            return false;
    return schema->column_count > 0;
}

static bool is_surely_header(struct table *table, const char *known, const struct schema *schema)
{
    return numeric_header_has_names(&table->layout, known) ||
           numeric_header_is_deliberate(&table->layout, has_all_columns(table, schema));
}

static enum status check_header(struct table *table, const char *known, const struct schema *schema,
                                struct error *err)
{
    const struct layout *layout = &table->layout;
    bool is_a_sample = layout->data_line_above && layout->header.has_number;
    if (!is_a_sample &&
        (*table->spec->header || (!layout->data_line_above && is_surely_header(table, known, schema))))
        return STATUS_OK;

    error_format(
        err,
        "line %zu has numbers where a header would have the names of columns; if the table has none, set "
        "%s.header to false, which names them 0, 1 and so on",
        layout->data_line_above ? layout->data_line_above : layout->header.line, table->key);
    if (!is_a_sample)
        error_advise(err, "if line %zu is the header, set it to true", layout->header.line);
    return STATUS_INVALID;
}

/* Without quotes, a number is a row's name only if it is the row's number. */
static bool could_name_row(struct cell cell, size_t row)
{
    struct decimal number;
    return cell.quoting == CELL_QUOTED ||
           value_read(cell, 0, &(struct strings){0}, &number) != VALUE_NUMBER ||
           (!number.has_mark && (number.value == (double)row || number.value == (double)row + 1));
}

/* What the first cells of the first rows look like. */
struct first_column {
    bool could_be_names; /* they all differ */
    bool are_numbers, is_always_wider, is_ever_longer;
    size_t rows;
};

static struct first_column examine_first_column(const struct table *table, struct csv *csv)
{
    enum { EXAMINED_ROWS = 100 };
    struct name_index seen = {0};
    struct first_column column = {.could_be_names = true, .are_numbers = true, .is_always_wider = true};
    for (; column.could_be_names && column.rows < EXAMINED_ROWS && csv_next(csv); column.rows++) {
        const char *name = csv_cell_string(csv, csv->cells[0]);
        column.could_be_names =
            could_name_row(csv->cells[0], column.rows) && name_index_find(&seen, name) == NAME_ABSENT;
        column.are_numbers &= isdigit((unsigned char)*csv->start) && !name[strspn(name, "0123456789")];
        column.is_always_wider &= csv->width > table->names.count;
        column.is_ever_longer |= csv->filled > table->names.count;
        name_index_add(&seen, name, column.rows);
    }
    name_index_free(&seen);
    return column;
}

/* Rows that are a cell longer than the header begin with their names. Between spaces, so do row numbers that
 * stand to the left of the header. */
static enum status find_row_names(struct table *table, struct error *err)
{
    enum { FEW_ROWS = 2 }; /* which may begin with 1 and 2 by chance */
    struct csv csv;
    csv_start(&csv, table->file.view, table->layout.delimiter);
    csv_skip_to_line(&csv, table->layout.header.line);
    bool is_indented = csv.delimiter == CSV_SPACES && *csv.start == ' ';
    struct first_column first = examine_first_column(table, &csv);
    csv_stop(&csv);

    if (!first.could_be_names || first.rows <= (layout_allows_row_names(&table->layout) ? 0 : FEW_ROWS))
        return STATUS_OK;
    table->has_row_names =
        (first.is_always_wider && first.is_ever_longer) || (is_indented && first.are_numbers);
    if (table->has_row_names || !first.is_always_wider || table->layout.header.width > table->names.count)
        return STATUS_OK;
    return error_set(
        err, STATUS_INVALID,
        "its rows have a cell more than line %zu, and their last is empty; put a delimiter before that "
        "line if they begin with their names, and otherwise after it",
        table->layout.header.line);
}

/* 0 if the source names none. */
static char delimiter_named(const char *name)
{
    static const struct {
        const char *name;
        char delimiter;
    } delimiters[] = {
        {"comma", ','}, {"semicolon", ';'}, {"tab", '\t'}, {"pipe", '|'}, {"spaces", CSV_SPACES}};
    for (size_t i = 0; i < COUNT_OF(delimiters); i++)
        if (strcmp(name, delimiters[i].name) == 0)
            return delimiters[i].delimiter;
    return 0;
}

static enum status find_table(struct table *table, const struct schema *schema, struct error *err)
{
    const char *label = table->spec->label;
    const char *known = *label || schema->column_count == 0 ? label : schema->columns[0].name;
    enum status status = contents_decode(&table->file, table->spec->encoding, table->key, err);
    if (status != STATUS_OK)
        return status;
    struct layout_hints hints = {known, delimiter_named(table->spec->delimiter), table->has_header};
    if (!layout_find(table->file.view, hints, &table->layout))
        return error_set(err, STATUS_INVALID, "is empty");
    if (has_only_inputs(table, schema) && table->layout.header.width != schema->column_count)
        return error_set(
            err, STATUS_INVALID,
            "has no header and %zu columns, but the model takes %zu; give it just those, or set %s.label if it "
            "has all that the training table had, or %s.delimiter if it was split wrongly",
            table->layout.header.width, schema->column_count, table->key, table->key);

    read_names(table, schema);
    status = check_header(table, known, schema, err);
    if (status == STATUS_OK && table->has_header)
        status = find_row_names(table, err);
    if (status == STATUS_OK && *label)
        status = table_find_column(table, label, &table->label, err);
    if (status == STATUS_OK && !table->has_header && *label && schema->label &&
        strcmp(label, schema->label) != 0)
        return error_set(err, STATUS_INVALID,
                         "has no header, so it must have the training table's columns, where the label is %s",
                         format_quoted(schema->label).string);
    return status;
}

enum status table_open(struct table *table, const SourceSpec *spec, const char *key,
                       const struct schema *schema, struct error *err)
{
    *table =
        (struct table){spec, key, .has_header = strcmp(spec->header, "false") != 0, .label = NAME_ABSENT};
    enum status status = contents_map(spec->csv, &table->file, err);
    if (status != STATUS_OK)
        return status;

    status = find_table(table, schema, err);
    return status == STATUS_OK ? status : error_wrap(err, status, "%s", spec->csv);
}

void table_close(struct table *table)
{
    contents_close(&table->file);
    strings_free(&table->names);
    name_index_free(&table->by_name);
    name_index_free(&table->by_folded_name);
    *table = (struct table){0};
}
