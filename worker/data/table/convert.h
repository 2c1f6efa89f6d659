/* Reads a table's rows into floats, as schema_encode takes them. One more float ends each row: its target, or
 * its label's position among the schema's labels. */
#pragma once

#include "worker/data/source.h"
#include "worker/data/table/table.h"

/* Adds new labels to the request's schema, and new categories while that is learning. */
enum status table_convert(struct table *table, const struct source_request *request, struct array *out,
                          struct error *err);
