/* Decides which columns are inputs, and of what kind, from the tables and the job's `data.table`. */
#pragma once

#include "worker/data/source.h"

/* Gives an empty schema its columns, or reports an error at `key`, within it or in data.table. Training
 * tables may have categories and missing values. Any other table is for a model that knows its inputs only by
 * their order, so every column is a number. This opens the request's first_table. */
void schema_infer(SourceSpec *const *specs, size_t count, const char *key,
                  const struct source_request *request);

/* Reports the keys in data.table that a schema from earlier training contradicts. */
void schema_check_settings(const struct source_request *request);
