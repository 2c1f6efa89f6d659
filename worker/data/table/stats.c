#include "worker/data/table/stats.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "worker/data/table/value.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <xxhash.h>

void stats_add_column(struct table_stats *stats, char *name)
{
    *APPEND(stats->columns, stats->column_count) =
        (struct column_stats){name, .least = INT64_MAX, .greatest = INT64_MIN};
}

static void sample(struct column_stats *column, struct cell cell)
{
    if (column->hash_count < STATS_SAMPLED_CELLS)
        *APPEND(column->hashes, column->hash_count) = XXH3_64bits(cell.text, cell.length);
}

static void note_number(struct column_stats *column, struct cell cell, double number, bool is_first_row)
{
    column->numbers++;
    column->has_fraction =
        column->has_fraction || fabs(number) >= 0x1p63 || number != (double)(int64_t)number;
    if (column->has_fraction)
        return;

    int64_t whole = (int64_t)number;
    column->breaks_count |= whole != column->latest + 1 && !(is_first_row && (whole == 0 || whole == 1));
    column->latest = whole;
    column->least = whole < column->least ? whole : column->least;
    column->greatest = whole > column->greatest ? whole : column->greatest;
    column->sum += (uint64_t)whole;
    column->sum_of_squares += (uint64_t)whole * (uint64_t)whole;
    sample(column, cell);
}

static void note_text(struct column_stats *column, struct rows *rows, size_t at)
{
    struct cell cell = rows_cell(rows, at);
    if (column->texts++ == 0) {
        struct error place;
        table_report_cell(rows->table, rows_place(rows, at), &place, "is not a number");
        column->first_text_place = string_format("%s: %s", rows->table->spec->csv, place.message);
        column->first_text = string_copy(csv_cell_string(&rows->csv, cell));
    }

    size_t first = 0;
    while (first < cell.length && !isalnum((unsigned char)cell.text[first]))
        first++;
    column->has_word |= first == cell.length || !isdigit((unsigned char)cell.text[first]);
    sample(column, cell);
}

/* Whether further cells can only confirm its kind, or be errors. Whole numbers that differ may yet turn out
 * to number the rows. */
static bool is_clear(const struct column_stats *column)
{
    enum { ENOUGH_NUMBERS = 256 };
    if (column->texts > 0 || column->has_fraction)
        return column->has_fraction;
    return column->numbers >= ENOUGH_NUMBERS && column->breaks_count &&
           (uint64_t)column->greatest - (uint64_t)column->least < column->numbers - 1;
}

static void note_cell(struct column_stats *column, struct rows *rows, size_t at, bool is_first_row,
                      const struct strings *missing_markers)
{
    struct decimal number;
    enum value_kind kind = value_read(rows_cell(rows, at), 0, missing_markers, &number);
    column->has_missing |= kind == VALUE_MISSING;
    if (kind == VALUE_NUMBER)
        note_number(column, rows_cell(rows, at), number.value, is_first_row);
    else if (kind == VALUE_TEXT)
        note_text(column, rows, at);
}

enum status stats_read(struct table_stats *stats, struct table *table, const struct strings *missing_markers,
                       struct error *err)
{
    struct unclear {
        struct column_stats *column;
        size_t at; /* in this table */
    } *unclear = memory_new(stats->column_count, sizeof *unclear);

    size_t count = 0, width = 0;
    for (size_t i = 0, at; i < stats->column_count; i++) {
        struct column_stats *column = &stats->columns[i];
        if (!is_clear(column) && table_find_column(table, column->name, &at, err) == STATUS_OK) {
            unclear[count++] = (struct unclear){column, at};
            width = size_max(width, at + 1);
        }
    }

    struct rows rows;
    rows_start(&rows, table, width);
    for (bool is_first_row = true; count > 0 && rows_next(&rows, err); is_first_row = false) {
        size_t kept = 0;
        for (size_t i = 0; i < count; i++) {
            note_cell(unclear[i].column, &rows, unclear[i].at, is_first_row, missing_markers);
            if (!is_clear(unclear[i].column))
                unclear[kept++] = unclear[i];
        }
        count = kept;
        stats->has_rows = true;
    }
    free(unclear);
    return rows_stop(&rows);
}

static int compare_hashes(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

size_t stats_count_distinct(struct column_stats *column)
{
    if (column->hash_count == 0)
        return 0;

    qsort(column->hashes, column->hash_count, sizeof *column->hashes, compare_hashes);
    size_t distinct = 1;
    for (size_t i = 1; i < column->hash_count; i++)
        distinct += column->hashes[i] != column->hashes[i - 1];
    return distinct;
}

/* Other numbers that have the same range, sum and sum of squares are too rare to matter. */
bool stats_counts_rows(const struct column_stats *column)
{
    if (column->has_fraction || column->has_missing || column->texts > 0 ||
        (column->least != 0 && column->least != 1))
        return false;
    if (!column->breaks_count)
        return true;
    if ((size_t)(column->greatest - column->least) + 1 != column->numbers)
        return false;

    uint64_t sum = 0, sum_of_squares = 0;
    for (uint64_t i = (uint64_t)column->least; i <= (uint64_t)column->greatest; i++) {
        sum += i;
        sum_of_squares += i * i;
    }
    return sum == column->sum && sum_of_squares == column->sum_of_squares;
}

void stats_free(struct table_stats *stats)
{
    for (size_t i = 0; i < stats->column_count; i++) {
        struct column_stats *column = &stats->columns[i];
        free(column->name);
        free(column->first_text);
        free(column->first_text_place);
        free(column->hashes);
    }
    free(stats->columns);
    *stats = (struct table_stats){0};
}
