/* The rows below a table's header, each checked to fit it. */
#pragma once

#include "worker/data/table/table.h"

struct rows {
    const struct table *table;
    struct csv csv;
    size_t least_width;
    struct first_row {
        size_t line, width;
    } first;
    enum status status;
};

/* Rows may all end early, if they have the first `least_width` columns. */
void rows_start(struct rows *rows, const struct table *table, size_t least_width);

/* False at the end, and at a row that does not fit the header. */
bool rows_next(struct rows *rows, struct error *err);

/* Gives the status of rows_next. */
enum status rows_stop(struct rows *rows);

static inline const struct cell *rows_cells(const struct rows *rows)
{
    return rows->csv.cells + rows->table->has_row_names;
}

static inline struct cell rows_cell(const struct rows *rows, size_t column)
{
    return rows_cells(rows)[column];
}

/* Where a cell is, to name it in an error. */
struct cell_place {
    struct cell cell;
    size_t line, column;
};

static inline struct cell_place rows_place(const struct rows *rows, size_t column)
{
    return (struct cell_place){rows_cell(rows, column), rows->csv.line, column};
}

/* Reads "line 3, column 2 (name): 'cell' <format>". */
void table_report_cell(const struct table *table, struct cell_place place, struct error *err,
                       const char *format, ...) PRINTF_LIKE(4);

/* Yields STATUS_INVALID. */
#define table_refuse_cell(...) (table_report_cell(__VA_ARGS__), STATUS_INVALID)
