/* A table in a text file: its header, and its columns by name. */
#pragma once

#include "rpc/proto/job.pb-c.h"
#include "worker/data/format/contents.h"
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
