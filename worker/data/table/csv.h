/* The rows of delimited UTF-8 text, one at a time, with the line on which each begins. We read a table twice,
 * which with libcsv takes longer than pandas takes in all, so this is our own splitter, and it copies
 * nothing. */
#pragma once

#include "base/file.h"

/* As a delimiter, CSV_SPACES is any run of spaces and tabs, and CSV_NO_DELIMITER makes each line one cell. */
enum { CSV_SPACES = ' ', CSV_NO_DELIMITER = '\n' };

/* Borrows from the text. Its quotes and the spaces around it are left out. */
struct cell {
    const char *text;
    size_t length;
    enum {
        CELL_BARE,
        CELL_QUOTED,
        CELL_BADLY_QUOTED, /* a quote opens it and none closes it, so it is read as a bare one */
    } quoting;
};

struct csv {
    /* The current row */
    struct cell *cells;
    size_t width;  /* the number of its cells */
    size_t filled; /* the number up to the last that is not empty */
    size_t line;
    const char *start;

    const char *at, *end;
    char delimiter;
    bool keeps_empty_rows; /* except blank lines, unless there is only one column */
    size_t next_line, capacity;
    struct text string;
};

/* Borrows the text. */
void csv_start(struct csv *csv, struct mapping text, char delimiter);
void csv_stop(struct csv *csv);

/* Skips empty rows. False at the end. */
bool csv_next(struct csv *csv);

/* Reads on until the current row begins on that line, or later. */
void csv_skip_to_line(struct csv *csv, size_t line);

/* Whether each of the row's several lines could be a row of its own, so that stray quotes have likely joined
 * them. */
bool csv_joins_rows(const struct csv *csv);

/* The cell as a string, with doubled quotes made single and each line end "\n". It is valid until the next
 * call. */
const char *csv_cell_string(struct csv *csv, struct cell cell);

/* Appends a cell, in quotes if it needs them. Text that a spreadsheet would take for a formula gets an
 * apostrophe in front. */
void csv_append_cell(struct text *out, const char *cell);
