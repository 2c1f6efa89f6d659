#include "worker/data/table/rows.h"

#include "base/numbers.h"
#include "worker/data/table/numeric_header.h"

#include <string.h>

/* Between spaces, a cell that is absent moves all that follow it. */
void rows_start(struct rows *rows, const struct table *table, size_t least_width)
{
    *rows = (struct rows){table, .least_width = table->layout.delimiter == CSV_SPACES ? table->names.count
                                                                                      : least_width};
    csv_start(&rows->csv, table->file.view, table->layout.delimiter);
    if (table->has_header)
        csv_skip_to_line(&rows->csv, table->layout.header.line);
}

/* Tables that were joined with cat have their header again. */
static bool repeats_header(struct rows *rows)
{
    const struct table *table = rows->table;
    bool is_same = table->has_header && numeric_header_is_distinctive(&table->layout) &&
                   rows->csv.filled == table->names.count;
    for (size_t i = rows->csv.filled; is_same && i-- > 0;)
        is_same = rows->csv.cells[i].length == strlen(table->names.items[i]) &&
                  memcmp(rows->csv.cells[i].text, table->names.items[i], rows->csv.cells[i].length) == 0;
    return is_same;
}

/* A cell too many or too few moves the others, so rows may differ in width only by empty cells at the
 * header's end. */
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

    bool reports_first = fits_header && width == least;
    size_t found = reports_first ? rows->first.width : size_max(width, csv->filled);
    return error_set(
        err, STATUS_INVALID, "line %zu has %zu cell%s, but line %zu makes %zu columns; %s",
        reports_first ? rows->first.line : csv->line, found, found == 1 ? "" : "s", table->layout.header.line,
        least,
        found > least ? "give the header a cell for each column, one of row names too, and put quotes around "
                        "a cell that holds the delimiter"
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

void table_report_cell(const struct table *table, struct cell_place place, struct error *err,
                       const char *format, ...)
{
    struct text what = {0};
    text_append(&what, place.cell.text, size_min(place.cell.length, sizeof(struct short_string)));
    struct short_string cell =
        what.length ? format_quoted(what.data) : (struct short_string){"the empty cell"};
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
