/* Statistics from a first pass over the training tables, which show what each column holds. The pass stops
 * reading a column as soon as its kind is clear, so for most tables it ends early. */
#pragma once

#include "worker/data/table/rows.h"

enum { STATS_SAMPLED_CELLS = 4096 };

struct column_stats {
    char *name;
    size_t numbers, texts;
    bool has_fraction, has_missing;
    bool has_word;          /* some text has a letter before any digit, unlike a date, a price or 60 kg */
    char *first_text;       /* the cell */
    char *first_text_place; /* the cell and its position, as an error gives them */

    /* While all numbers are whole */
    int64_t least, greatest, latest;
    uint64_t sum, sum_of_squares; /* modulo 2^64 */
    bool breaks_count;            /* a number neither follows the last, nor begins a table at 0 or 1 */

    uint64_t *hashes; /* of the first cells that are text or whole numbers */
    size_t hash_count;
};

/* A zeroed one is empty. */
struct table_stats {
    struct column_stats *columns;
    size_t column_count;
    bool has_rows;
};

/* Takes `name`. */
void stats_add_column(struct table_stats *stats, char *name);

/* Skips the columns that this table lacks. */
enum status stats_read(struct table_stats *stats, struct table *table, const struct strings *missing_markers,
                       struct error *err);

/* How many of its sampled cells differ. */
size_t stats_count_distinct(struct column_stats *column);

/* Whether it has each of the numbers from 0, or from 1, once: in any order, or counting anew in each table.
 */
bool stats_counts_rows(const struct column_stats *column);

void stats_free(struct table_stats *stats);
