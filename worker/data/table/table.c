#include "worker/data/table/table.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "base/spelling.h"
#include "worker/data/table/value.h"

#include <stdlib.h>
#include <string.h>

/* Columns */

/* Few tables need the folded names, so they are made on demand. numpy.savetxt puts "# " before its header. */
static size_t find_folded(struct table *table, const char *name)
{
    for (size_t i = table->by_folded_name.places ? table->names.count : 0; i < table->names.count; i++) {
        char *folded = name_fold(table->names.items[i]);
        name_index_add(&table->by_folded_name, folded + strspn(folded, "# "), i);
        free(folded);
    }

    char *folded = name_fold(name);
    const char *bare = folded + strspn(folded, "# ");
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
                         table->layout.header.line, phrase_quoted(name).string);
    if (*out != NAME_ABSENT)
        return STATUS_OK;

    struct spelling spelling = {.typed = name};
    for (size_t i = 0; i < table->names.count && i < 50; i++)
        spelling_offer(&spelling, table->names.items[i]);
    error_format(err, "has no column %s", phrase_quoted(name).string);
    spelling_advise(&spelling, table->has_header ? "the header seems to be" : "with no header they are", err);
    if (table->has_header && *name && !name[strspn(name, "0123456789")])
        error_advise(err, "if there is no header, set %s.header=false", table->key);
    else if (table->names.count == 1)
        error_advise(err, "%s.delimiter can say what sets the cells apart", table->key);
    return STATUS_INVALID;
}

/* The header */

static void skip_to_line(struct csv *csv, size_t line)
{
    while (csv_next(csv) && csv->line < line)
        continue;
}

/* With no header and no label, a table has just the inputs of a trained model, in their order. */
static bool has_only_inputs(const struct table *table, const struct schema *schema)
{
    return !table->has_header && !*table->spec->label && schema->column_count > 0 && !schema->is_by_position;
}

static void read_names(struct table *table, const struct schema *schema)
{
    struct csv csv;
    csv_start(&csv, table->file.view, table->layout.delimiter);
    skip_to_line(&csv, table->layout.header.line);
    bool has_comment_sign = table->has_header && csv.delimiter == CSV_SPACES &&
                            csv.filled > table->layout.next.filled &&
                            strcmp(csv_spell(&csv, csv.cells[0]), "#") == 0;

    for (size_t i = has_comment_sign; i < (table->has_header ? csv.filled : csv.width); i++) {
        char *name = table->has_header                ? name_normalize(csv_spell(&csv, csv.cells[i]))
                     : has_only_inputs(table, schema) ? string_copy(schema->columns[i].name)
                                                      : string_format("%zu", i);
        name_index_add(&table->by_name, name, table->names.count);
        strings_add(&table->names, name);
    }
    csv_stop(&csv);
}

/* Numbers are names only if something shows it. Otherwise they may be the first sample. */
static bool is_surely_header(struct table *table, const char *known, const struct schema *schema)
{
    enum { FEW_COLUMNS = 4 }; /* a sample of so few whole numbers may count up by chance */
    const struct row_summary *header = &table->layout.header, *next = &table->layout.next;
    bool is_known_a_number = decimal_parse(known, strlen(known), '.', &(struct decimal){0});
    if (header->values == 0 || (header->has_known_name && !is_known_a_number) ||
        (header->texts >= header->values && next->texts < header->texts && next->values > header->values))
        return true;

    bool has_all_columns = schema->column_count > 0;
    for (size_t i = 0; has_all_columns && i < schema->column_count; i++)
        has_all_columns = find(table, schema->columns[i].name) != NAME_ABSENT;
    if (header->values > FEW_COLUMNS)
        return has_all_columns || header->values_count_up;
    return header->values_count_up && header->values > 1 && header->first_value == 0 && next->has_fraction;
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

/* Rows that are a cell longer than the header begin with their names, if those all differ.
 */
static bool has_row_names(const struct table *table)
{
    enum { EXAMINED_ROWS = 100 };
    if (!table->has_header || !layout_allows_row_names(&table->layout))
        return false;

    struct csv csv;
    struct name_index seen = {0};
    bool are_names = true, is_any_longer = false;
    csv_start(&csv, table->file.view, table->layout.delimiter);
    skip_to_line(&csv, table->layout.header.line);
    for (size_t row = 0; are_names && row < EXAMINED_ROWS && csv_next(&csv); row++) {
        const char *name = csv_spell(&csv, csv.cells[0]);
        are_names = csv.width > table->names.count && could_name_row(csv.cells[0], row) &&
                    name_index_find(&seen, name) == NAME_ABSENT;
        name_index_add(&seen, name, row);
        is_any_longer |= csv.filled > table->names.count;
    }
    name_index_free(&seen);
    csv_stop(&csv);
    return are_names && is_any_longer;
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
            "has no header and %zu columns, but the model takes %zu; give it just those, or if it has "
            "all that the training table had, set %s.label to the label's column",
            table->layout.header.width, schema->column_count, table->key);

    read_names(table, schema);
    table->has_row_names = has_row_names(table);
    status = check_header(table, known, schema, err);
    return status == STATUS_OK && *label ? table_find_column(table, label, &table->label, err) : status;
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
}

/* Rows */

/* Between spaces, a cell that is absent moves all that follow it. */
void rows_start(struct rows *rows, const struct table *table, size_t least_width)
{
    *rows = (struct rows){table, .least_width = table->layout.delimiter == CSV_SPACES ? table->names.count
                                                                                      : least_width};
    csv_start(&rows->csv, table->file.view, table->layout.delimiter);
    if (table->has_header)
        skip_to_line(&rows->csv, table->layout.header.line);
}

/* Tables that were joined with cat have their header again. One of numbers could be a sample. */
static bool repeats_header(struct rows *rows)
{
    const struct table *table = rows->table;
    bool is_same = table->has_header && table->layout.header.texts > table->layout.header.values &&
                   rows->csv.filled == table->names.count;
    for (size_t i = rows->csv.filled; is_same && i-- > 0;)
        is_same = rows->csv.cells[i].length == strlen(table->names.items[i]) &&
                  memcmp(rows->csv.cells[i].text, table->names.items[i], rows->csv.cells[i].length) == 0;
    return is_same;
}

/* A cell too many or too few moves the others, so rows may differ in width only by the header's empty end. */
static enum status check_width(struct rows *rows, struct error *err)
{
    const struct table *table = rows->table;
    const struct csv *csv = &rows->csv;
    size_t least = table->names.count + table->has_row_names,
           most = table->layout.header.width + table->has_row_names;
    size_t width = csv->width > least && csv->width <= most ? least : csv->width;
    bool fits_header = csv->filled <= least && width >= rows->least_width + table->has_row_names;
    if (fits_header && !rows->first.line)
        rows->first = (struct first_row){csv->line, width};
    if (fits_header && width == rows->first.width)
        return STATUS_OK;

    bool blames_first = fits_header && width == least;
    size_t found = blames_first ? rows->first.width : width;
    return error_set(err, STATUS_INVALID, "line %zu has %zu cell%s, but line %zu makes %zu columns; %s",
                     blames_first ? rows->first.line : csv->line, found, found == 1 ? "" : "s",
                     table->layout.header.line, least,
                     found > least
                         ? "name every column, and put quotes around a cell that holds the delimiter"
                         : "delete the line if it is no sample, and write NA for a missing value");
}

bool rows_next(struct rows *rows, struct error *err)
{
    do {
        if (!csv_next(&rows->csv))
            return false;
    } while (repeats_header(rows));

    rows->status =
        !csv_joins_rows(&rows->csv)
            ? check_width(rows, err)
            : error_set(err, STATUS_INVALID,
                        "lines %zu to %zu each look like a row, but quotes join them; put quotes around a "
                        "cell that has a quote, and write that one twice",
                        rows->csv.line, rows->csv.next_line - 1);
    return rows->status == STATUS_OK;
}

enum status rows_stop(struct rows *rows)
{
    csv_stop(&rows->csv);
    return rows->status;
}

void table_blame_cell(const struct table *table, struct cell_place place, struct error *err,
                      const char *format, ...)
{
    struct text what = {0};
    text_append(&what, place.cell.text, size_min(place.cell.length, sizeof(struct phrase)));
    struct phrase cell = what.length ? phrase_quoted(what.data) : (struct phrase){"the empty cell"};
    text_truncate(&what, 0);

    va_list arguments;
    va_start(arguments, format);
    text_vprintf(&what, format, arguments);
    va_end(arguments);
    error_format(err, "line %zu, column %zu (%.200s): %s %s", place.line,
                 place.column + 1 + table->has_row_names, table->names.items[place.column], cell.string,
                 text_string(&what));
    text_free(&what);
}
