/* A first row that has numbers may be a header, as 0, 1, 2 or 2019, 2020 is, or the first sample of a table
 * with no header. These are the rules that tell the two apart. */
#pragma once

#include "worker/data/table/layout.h"

/* The line of a row above the header that looks like a sample, or 0. `rows` are the table's first. */
size_t numeric_header_find_sample_above(const struct row_summary *rows, const struct row_summary *header);

/* Whether the header's text settles it: there are no numbers, or it has the column `known`, or it has text
 * where the next row has numbers. */
bool numeric_header_has_names(const struct layout *layout, const char *known);

/* Whether its numbers are too unlikely for a sample. `has_all_columns` says that they name every column of
 * the trained model. */
bool numeric_header_is_deliberate(const struct layout *layout, bool has_all_columns);

/* Whether a later row that equals the header must be the header again, and cannot be a sample. */
bool numeric_header_is_distinctive(const struct layout *layout);

/* Whether a row's label shows that the header was a sample after all, by being its column's name too. */
bool numeric_header_is_refuted(const struct layout *layout, const char *column_name, const char *label);
