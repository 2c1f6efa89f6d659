/* Finds where a table lies in delimited text: its delimiter, and its header below any title. */
#pragma once

#include "base/file.h"

/* What the search needs to know of a row. */
struct row_summary {
    size_t line;
    size_t width, filled; /* as in struct csv */
    size_t texts, values; /* a value is a number, or marks a missing one */
    size_t indent;        /* the empty cells before the first of those */
    bool has_known_name, has_number, has_fraction, is_first_quoted, is_comment, has_delimiter_in_text;
    bool values_count_up; /* as 0, 1, 2 or 2019, 2020 do */
    double first_value;
};

struct layout {
    char delimiter;
    struct row_summary header; /* the first row, if there is none */
    struct row_summary next;   /* zeroed if there is none */
    size_t data_line_above;    /* of a row above the header that looks like a sample, or 0 */
};

struct layout_hints {
    const char *known_name; /* of some column, or empty */
    char delimiter;         /* 0 for any */
    bool has_header;
};

/* False if the text has no row. */
bool layout_find(struct mapping text, struct layout_hints hints, struct layout *out);

/* Whether the header's first cell is only the "#" of numpy.savetxt, and names no column. */
bool layout_is_comment_cell(const struct layout *layout, const char *first_cell);

/* Whether rows may begin with a name that has no cell in the header, as R writes them. */
bool layout_allows_row_names(const struct layout *layout);
