/* A first pass over the training tables, to learn what each column holds. It leaves a column as soon as that
 * is clear, so for most tables it ends early. */
#pragma once

#include "worker/data/table/rows.h"

enum { SURVEY_SAMPLED_CELLS = 4096 };

struct column_survey {
    char *name;
    size_t numbers, texts;
    bool has_fraction, has_missing;
    bool has_word;          /* some text has a letter before any digit, unlike a date, a price or 60 kg */
    char *first_text;       /* the cell */
    char *first_text_place; /* it and where it is, as an error names it */

    /* While all numbers are whole */
    int64_t least, greatest, latest;
    uint64_t sum, sum_of_squares; /* modulo 2^64 */
    bool breaks_count;            /* one is not one more than the last, nor the 0 or 1 that begins a table */

    uint64_t *hashes; /* of the first cells that are text or whole numbers */
    size_t hash_count;
};

/* A zeroed one is empty. */
struct survey {
    struct column_survey *columns;
    size_t column_count;
    bool has_rows;
};

/* Takes `name`. */
void survey_add_column(struct survey *survey, char *name);

/* Passes over the columns that this table lacks. */
enum status survey_read(struct survey *survey, struct table *table, const struct strings *missing_markers,
                        struct error *err);

/* How many of its sampled cells differ. */
size_t survey_count_distinct(struct column_survey *column);

/* Whether it has each of the numbers from 0, or from 1, once: in any order, or counting anew in each table.
 */
bool survey_counts_rows(const struct column_survey *column);

void survey_free(struct survey *survey);
