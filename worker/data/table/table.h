/* A table in a text file: its columns by name, and its rows. */
#pragma once

#include "rpc/proto/job.pb-c.h"
#include "worker/data/contents.h"
#include "worker/data/table/csv.h"
#include "worker/data/table/layout.h"
#include "worker/data/table/schema.h"

/* A zeroed one is closed. */
struct table {
    const SourceSpec *spec;
    const char *key; /* of the source, for advice */
    struct contents file;
    struct layout layout;
    bool has_header, has_row_names;
    struct strings names; /* with no header: 0, 1 and so on */
    struct name_index by_name, by_folded_name;
    size_t label; /* a column, or NAME_ABSENT */
};

/* `schema` has the columns to expect, if any. Its errors name the path, and those of the functions below do
 * not. The caller calls table_close, even after a failure. */
enum status table_open(struct table *table, const SourceSpec *spec, const char *key,
                       const struct schema *schema, struct error *err);
void table_close(struct table *table);

/* Letter case and spacing matter only between columns that differ in nothing else. */
enum status table_find_column(struct table *table, const char *name, size_t *out, struct error *err);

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

static inline struct cell rows_cell(const struct rows *rows, size_t column)
{
    return rows->csv.cells[column + rows->table->has_row_names];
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
void table_blame_cell(const struct table *table, struct cell_place place, struct error *err,
                      const char *format, ...) PRINTF_LIKE(4);

/* Yields STATUS_INVALID. */
#define table_refuse_cell(...) (table_blame_cell(__VA_ARGS__), STATUS_INVALID)
