/* The advice at the end of a table's errors: settings, as `--set` takes them. */
#pragma once

#include "base/text.h"
#include "rpc/proto/job.pb-c.h"

#include <stdbool.h>

/* What the job says of a column. */
enum role { ROLE_UNSTATED, ROLE_IGNORED, ROLE_NUMERIC, ROLE_CATEGORICAL, ROLE_COUNT };

/* One of the lists in data.table. */
struct column_list {
    const char *key;
    char **names;
    size_t count;
};

struct column_list column_list_of(const TableSpec *settings, enum role role);

/* Appends the setting that adds `names` to the list. */
void advise_column_list(struct column_list list, char *const *names, size_t count, struct text *out);

/* Appends what to do about a cell of text among numbers. */
void advise_on_stray_text(const TableSpec *settings, const char *cell, const char *column,
                          bool may_be_categorical, struct text *out);
