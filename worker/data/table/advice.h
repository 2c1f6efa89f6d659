/* Settings for an error to advise, as `--set` takes them. */
#pragma once

#include "base/text.h"
#include "rpc/proto/job.pb-c.h"

#include <stdbool.h>

/* What the job says of a column. */
enum role { ROLE_UNSTATED, ROLE_IGNORED, ROLE_NUMERIC, ROLE_CATEGORICAL, ROLE_COUNT };

/* One of the lists in data.table. */
struct listing {
    const char *key;
    char **names;
    size_t count;
};

struct listing listing_of(const TableSpec *settings, enum role role);

/* Appends the setting that adds `names` to the list. */
void advise_listing(struct listing listing, char *const *names, size_t count, struct text *out);

/* Appends what to do about a cell of text among numbers. */
void advise_on_stray_text(const TableSpec *settings, const char *cell, const char *column,
                          bool may_be_categorical, struct text *out);
