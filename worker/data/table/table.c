#include "worker/data/table/table.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "base/spelling.h"
#include "worker/data/table/decimal.h"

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
    return STATUS_INVALID;
}

/* The header */

static void skip_to_line(struct csv *csv, size_t line)
{
    while (csv_next(csv) && csv->line < line)
        continue;
}

/* Without a header, a table that has just the inputs has them in their order. */
static void read_names(struct table *table, const struct schema *schema)
{
    struct csv csv;
    csv_start(&csv, table->file.view, table->layout.delimiter);
    skip_to_line(&csv, table->layout.header.line);
    bool has_only_inputs = !*table->spec->label && csv.width == schema->column_count;
    bool has_comment_sign = table->has_header && csv.delimiter == CSV_SPACES &&
                            csv.count > table->layout.next.count &&
                            strcmp(csv_spell(&csv, csv.cells[0]), "#") == 0;

    for (size_t i = has_comment_sign; i < (table->has_header ? csv.count : csv.width); i++) {
        char *name = table->has_header ? name_normalize(csv_spell(&csv, csv.cells[i]))
                     : has_only_inputs ? string_copy(schema->columns[i].name)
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
    return (has_all_columns || (header->values_count_up && header->values > 1)) &&
           (header->values > FEW_COLUMNS || next->has_fraction);
}

static enum status check_header(struct table *table, const char *known, const struct schema *schema,
                                struct error *err)
{
    const struct layout *layout = &table->layout;
    if (*table->spec->header || (!layout->data_line_above && is_surely_header(table, known, schema)))
        return STATUS_OK;
    return error_set(
        err, STATUS_INVALID,
        "line %zu has numbers where a header would have the names of columns; set %s.header to "
        "false if the table has none, which names them 0, 1 and so on, or to true if line %zu is it",
        layout->data_line_above ? layout->data_line_above : layout->header.line, table->key,
        layout->header.line);
}

/* Rows that are a cell longer than the header begin with their names, if those differ and are no fractions.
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
        struct cell cell = csv.cells[0];
        struct decimal number;
        bool is_fraction = cell.quoting == CELL_BARE && decimal_parse(cell.text, cell.length, '.', &number) &&
                           number.has_mark;
        const char *name = csv_spell(&csv, cell);
        are_names =
            csv.width > table->names.count && !is_fraction && name_index_find(&seen, name) == NAME_ABSENT;
        name_index_add(&seen, name, row);
        is_any_longer |= csv.count > table->names.count;
    }
    name_index_free(&seen);
    csv_stop(&csv);
    return are_names && is_any_longer;
}

static enum status find_table(struct table *table, const struct schema *schema, struct error *err)
{
    const char *label = table->spec->label;
    const char *known = *label || schema->column_count == 0 ? label : schema->columns[0].name;
    enum status status = contents_decode(&table->file, table->spec->encoding, table->key, err);
    if (status != STATUS_OK)
        return status;
    if (!layout_find(table->file.view, known, table->has_header, &table->layout))
        return error_set(err, STATUS_INVALID, "is empty");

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

/* Tables that were joined with cat have their header again. One with numbers could be a sample. */
static bool repeats_header(struct rows *rows)
{
    const struct table *table = rows->table;
    bool is_same =
        table->has_header && table->layout.header.values == 0 && rows->csv.count == table->names.count;
    for (size_t i = rows->csv.count; is_same && i-- > 0;)
        is_same = rows->csv.cells[i].length == strlen(table->names.items[i]) &&
                  memcmp(rows->csv.cells[i].text, table->names.items[i], rows->csv.cells[i].length) == 0;
    return is_same;
}

bool rows_next(struct rows *rows, struct error *err)
{
    const struct table *table = rows->table;
    const struct csv *csv = &rows->csv;
    do {
        if (!csv_next(&rows->csv))
            return false;
    } while (repeats_header(rows));

    size_t expected = table->names.count + table->has_row_names;
    if (csv->count <= expected && csv->width >= rows->least_width + table->has_row_names)
        return true;

    bool is_long = csv->count > expected;
    rows->status = error_set(
        err, STATUS_INVALID, "line %zu has %zu cell%s, but line %zu makes %zu columns; %s", csv->line,
        is_long ? csv->count : csv->width, csv->width == 1 ? "" : "s", table->layout.header.line, expected,
        is_long ? "name every column, and put quotes around a cell that holds the delimiter"
                : "delete the line if it is no sample, and write NA for a missing value");
    return false;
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
