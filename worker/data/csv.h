/* The rows of delimited UTF-8 text, one at a time, with the line on which each begins. */
#pragma once

#include "base/file.h"

#include <csv.h>

struct csv {
    size_t line, count; /* of the row at hand, and its cells up to the last that is not empty */

    struct csv_parser parser;
    struct mapping rest;
    size_t lines_read;
    struct text cells, offsets;
    bool has_row;
};

/* Borrows the text. */
void csv_start(struct csv *csv, struct mapping text, char delimiter);
void csv_stop(struct csv *csv);

/* Passes over empty rows. False at the end. */
bool csv_next(struct csv *csv);

/* Without the spaces around it. Empty past the last. */
const char *csv_cell(const struct csv *csv, size_t index);

/* Appends a cell, in quotes if it needs them. Text that a spreadsheet would take for a formula gets an
 * apostrophe in front. */
void csv_append_cell(struct text *out, const char *cell);
