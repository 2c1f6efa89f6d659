/* Reads a table's rows into floats, as schema_encode takes them. One more ends each row: its target, or the
 * place of its label among the schema's. */
#pragma once

#include "worker/data/source.h"
#include "worker/data/table/table.h"

/* Adds new labels to the request's schema, and new categories while that is learning. */
enum status table_convert(struct table *table, const struct source_request *request, struct array *out,
                          struct error *err);
