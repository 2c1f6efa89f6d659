/* Finds where a table lies in delimited text: its delimiter, and its header below any title. */
#pragma once

#include "base/file.h"

/* What the search needs to know of a row. */
struct row_summary {
    size_t line;
    size_t width, count;  /* as in struct csv */
    size_t texts, values; /* a value is a number, or marks a missing one */
    bool has_known_name, has_fraction, is_first_quoted;
    bool values_count_up; /* as 0, 1, 2 or 2019, 2020 do */
};

struct layout {
    char delimiter;
    struct row_summary header; /* the first row, if there is none */
    struct row_summary next;   /* zeroed if there is none */
    size_t data_line_above;    /* of a row above the header that looks like a sample, or 0 */
};

/* `known` is the name of some column, or empty. False if the text has no row. */
bool layout_find(struct mapping text, const char *known, bool has_header, struct layout *out);

/* Whether rows may begin with a name that has no cell in the header, as R writes them. */
bool layout_allows_row_names(const struct layout *layout);
