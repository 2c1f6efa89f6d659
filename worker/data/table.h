/* Finds a table in delimited text: its delimiter, its header below any title, and its columns. */
#pragma once

#include "worker/data/csv.h"
#include "worker/data/schema.h"

struct table {
    struct mapping text;
    char delimiter;
    size_t header_line;
    struct strings names; /* of all columns */
    size_t label;         /* a column, or SIZE_MAX */
    size_t *inputs;       /* a column for each of the schema's */
};

/* `label` may be empty. The first table gives the schema its columns: all that have a name, but the label's.
 * The caller calls table_free, even after a failure. */
enum status table_find(struct mapping text, const char *label, struct schema *schema, struct table *out,
                       struct error *err);
void table_free(struct table *table);

/* Starts `csv` so that its next row is the first below the header. */
void table_start(const struct table *table, struct csv *csv);
