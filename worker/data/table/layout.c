#include "worker/data/table/layout.h"

#include "base/memory.h"
#include "worker/data/table/names.h"
#include "worker/data/table/numeric_header.h"
#include "worker/data/table/value.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_TITLE_ROWS = 100, MAX_NAME_BYTES = 4096 };

/* Few rows of a title are so long, so the search need not read far into a wide table. */
enum { LONG_ROW_BYTES = 16 << 10, MAX_LONG_ROWS = 10 };

/* In a tie the earlier wins, since numbers have commas and spaces of their own. */
static const char delimiters[] = {'\t', ';', '|', ',', CSV_SPACES};

/* Whether the cell is the column name that we know of. `known` is folded. */
static bool is_known(struct csv *csv, size_t column, bool is_text, const char *known)
{
    struct cell cell = csv->cells[column];
    if (!is_text || cell.length > MAX_NAME_BYTES)
        return cell.length == strlen(known) && strncasecmp(cell.text, known, cell.length) == 0;

    char *name = name_fold(csv_cell_string(csv, cell));
    bool is_same = strcmp(name, known) == 0 ||
                   (column == 0 && *name == '#' && strcmp(name_skip_comment_sign(name), known) == 0);
    free(name);
    return is_same;
}

static bool holds_a_delimiter(struct cell cell)
{
    bool holds = false;
    for (size_t i = 0; !holds && cell.quoting == CELL_BARE && i < cell.length; i++)
        holds = memchr(delimiters, cell.text[i], sizeof delimiters);
    return holds;
}

static struct row_summary summarize_next(struct csv *csv, const char *known)
{
    if (!csv_next(csv))
        return (struct row_summary){0};

    struct row_summary row = {csv->line,
                              csv->width,
                              csv->filled,
                              .is_first_quoted = csv->cells[0].quoting == CELL_QUOTED,
                              .is_comment = csv->cells[0].length > 0 && *csv->cells[0].text == '#',
                              .values_count_up = true};
    double previous = 0;
    for (size_t i = 0; i < csv->filled; i++) {
        row.indent += csv->cells[i].length == 0 && row.indent == i;
        if (csv->cells[i].length == 0)
            continue;

        struct decimal number;
        enum value_kind kind = value_read(csv->cells[i], 0, &(struct strings){0}, &number);
        row.has_known_name |= *known && is_known(csv, i, kind == VALUE_TEXT, known);
        if (kind == VALUE_TEXT) {
            row.texts++;
            row.has_delimiter_in_text |= csv->delimiter == CSV_SPACES && holds_a_delimiter(csv->cells[i]);
            continue;
        }
        row.has_number |= kind == VALUE_NUMBER;
        row.has_fraction |= number.has_mark;
        row.values_count_up &=
            kind == VALUE_NUMBER && !number.has_mark && (row.values == 0 || number.value == previous + 1);
        previous = number.value;
        row.first_value = row.values == 0 ? number.value : row.first_value;
        row.values++;
    }
    return row;
}

/* Between spaces, the "#" that numpy.savetxt puts before its header is a cell of its own. */
static bool allows_comment_cell(const struct layout *layout)
{
    return layout->delimiter == CSV_SPACES;
}

bool layout_is_comment_cell(const struct layout *layout, const char *first_cell)
{
    return allows_comment_cell(layout) && layout->header.filled > layout->next.filled &&
           strcmp(first_cell, "#") == 0;
}

bool layout_allows_row_names(const struct layout *layout)
{
    bool may_be_bare =
        layout->delimiter == '\t' || (layout->delimiter == CSV_SPACES && layout->header.filled > 1);
    return may_be_bare || layout->next.is_first_quoted;
}

/* How good a choice is. The criteria are compared in order, the most important first. */
struct fitness {
    size_t criteria[6];
};

static bool is_greater(struct fitness a, struct fitness b)
{
    for (size_t i = 0; i < COUNT_OF(a.criteria); i++)
        if (a.criteria[i] != b.criteria[i])
            return a.criteria[i] > b.criteria[i];
    return false;
}

/* Spaces are the last resort, since titles, names and numbers have them too. */
static size_t rank_of_names(const struct layout *layout)
{
    size_t names = layout->header.texts + layout->header.values;
    return names == 1 ? 1 : layout->delimiter == CSV_SPACES ? 2 : 3;
}

static bool next_row_fits(const struct layout *layout)
{
    size_t slack = allows_comment_cell(layout);
    return layout->next.width + slack >= layout->header.filled &&
           layout->next.filled <= layout->header.width + layout_allows_row_names(layout);
}

/* The header is the first of the widest rows. A sample may hold the known name too, so it must not seem wider
 * just because its index has no name. */
static struct fitness fitness_of_header(const struct layout *layout)
{
    const struct row_summary *row = &layout->header, *next = &layout->next;
    bool is_above_a_sample =
        !row->has_number && (next->has_number || (row->has_known_name && !next->has_known_name));
    bool is_above_row_names = is_above_a_sample && next->filled == row->filled + 1;
    size_t columns = row->indent + row->texts + row->values + is_above_row_names;
    bool could_be_names = row->has_known_name || row->texts >= row->values;
    return (struct fitness){{row->has_known_name ? rank_of_names(layout) : 0, next_row_fits(layout),
                             could_be_names ? columns : 0, !row->is_comment}};
}

/* The right delimiter leaves the numbers below the header in one piece. */
static struct fitness fitness_of_delimiter(const struct layout *layout)
{
    const struct row_summary *header = &layout->header, *next = &layout->next;
    size_t rank = rank_of_names(layout);
    return (struct fitness){{header->has_known_name ? rank : 0, next_row_fits(layout), next->texts == 0,
                             header->texts >= header->values ? rank : 0, next->values, header->filled}};
}

/* With no header to go by, the right delimiter makes rows of one width, with many numbers and little text in
 * them. Spaces count only if they leave no other delimiter in a cell. */
static struct fitness fitness_without_header(const struct row_summary *rows, size_t count)
{
    size_t alike = 0, values_less_texts = SIZE_MAX / 2;
    bool is_possible = rows[0].width > 1;
    for (size_t i = 0; i < count; i++) {
        alike += rows[i].width == rows[0].width;
        values_less_texts += rows[i].values - rows[i].texts;
        is_possible &= !rows[i].has_delimiter_in_text;
    }
    return (struct fitness){{is_possible && 2 * alike > count, rows[0].width == 1, values_less_texts}};
}

static struct fitness find_with(struct mapping text, struct layout_hints hints, struct layout *out)
{
    struct csv csv;
    struct row_summary rows[MAX_TITLE_ROWS + 3] = {0};
    size_t count = 0;
    csv_start(&csv, text, hints.delimiter);
    for (size_t long_rows = 0; count < MAX_TITLE_ROWS + 2 && long_rows < MAX_LONG_ROWS; count++) {
        rows[count] = summarize_next(&csv, hints.known_name);
        if (!rows[count].line)
            break;
        long_rows += csv.at - csv.start > LONG_ROW_BYTES;
    }
    csv_stop(&csv);

    *out = (struct layout){hints.delimiter, rows[0], rows[1], 0};
    if (!hints.has_header)
        return fitness_without_header(rows, count);

    for (size_t i = 1; i < count && i <= MAX_TITLE_ROWS; i++) {
        struct layout layout = {hints.delimiter, rows[i], rows[i + 1], 0};
        if (is_greater(fitness_of_header(&layout), fitness_of_header(out)))
            *out = layout;
    }
    out->data_line_above = numeric_header_find_sample_above(rows, &out->header);
    return fitness_of_delimiter(out);
}

bool layout_find(struct mapping text, struct layout_hints hints, struct layout *out)
{
    char *folded = name_fold(hints.known_name);
    struct fitness best = {{0}};
    *out = (struct layout){0};
    for (size_t i = 0; i < COUNT_OF(delimiters); i++) {
        if (hints.delimiter && hints.delimiter != delimiters[i])
            continue;
        struct layout layout;
        struct fitness fitness =
            find_with(text, (struct layout_hints){folded, delimiters[i], hints.has_header}, &layout);
        if (layout.header.line && (!out->header.line || is_greater(fitness, best))) {
            *out = layout;
            best = fitness;
        }
    }
    free(folded);

    if (out->header.width == 1 && out->next.width <= 1 && !hints.delimiter)
        out->delimiter = CSV_NO_DELIMITER;
    return out->header.line > 0;
}
