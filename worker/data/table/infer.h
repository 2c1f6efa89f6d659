/* Decides which columns are inputs, and of what kind, from the tables and the job's `data.table`. */
#pragma once

#include "worker/data/source.h"

/* Gives an empty schema its columns, or blames `key`, a key within it or one in data.table. Training tables
 * may have categories and missing values. Others are for a model that knows its inputs only by their order,
 * so every column is a number. It opens the request's first_table. */
void schema_infer(SourceSpec *const *specs, size_t count, const char *key,
                  const struct source_request *request);

/* Blames the keys in data.table that a schema from earlier training contradicts. */
void schema_check_settings(const struct source_request *request);
