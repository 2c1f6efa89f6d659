#include "worker/data/table/layout.h"

#include "base/memory.h"
#include "worker/data/table/names.h"
#include "worker/data/table/value.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_TITLE_ROWS = 100, MOST_NAME_BYTES = 4096 };

/* In a tie the earlier wins, since numbers have commas and spaces of their own. */
static const char delimiters[] = {'\t', ';', '|', ',', CSV_SPACES};

struct search {
    struct mapping text;
    const char *known; /* folded */
    bool has_header;
};

/* numpy.savetxt puts "# " before its header. */
static bool is_known(struct csv *csv, size_t column, bool is_text, const char *known)
{
    struct cell cell = csv->cells[column];
    if (!is_text || cell.length > MOST_NAME_BYTES)
        return cell.length == strlen(known) && strncasecmp(cell.text, known, cell.length) == 0;

    char *name = name_fold(csv_spell(csv, cell));
    bool is_same = strcmp(name, known) == 0 ||
                   (column == 0 && *name == '#' && strcmp(name + strspn(name, "# "), known) == 0);
    free(name);
    return is_same;
}

static struct row_summary summarize_next(struct csv *csv, const char *known)
{
    if (!csv_next(csv))
        return (struct row_summary){0};

    struct row_summary row = {csv->line, csv->width, csv->count,
                              .is_first_quoted = csv->cells[0].quoting == CELL_QUOTED,
                              .values_count_up = true};
    double previous = 0;
    for (size_t i = 0; i < csv->count; i++) {
        if (csv->cells[i].length == 0)
            continue;

        struct decimal number;
        enum value_kind kind = value_read(csv->cells[i], 0, &(struct strings){0}, &number);
        row.has_known_name |= *known && is_known(csv, i, kind == VALUE_TEXT, known);
        if (kind == VALUE_TEXT) {
            row.texts++;
            continue;
        }
        row.has_fraction |= number.has_mark;
        row.values_count_up &=
            kind == VALUE_NUMBER && !number.has_mark && (row.values == 0 || number.value == previous + 1);
        previous = number.value;
        row.values++;
    }
    return row;
}

bool layout_allows_row_names(const struct layout *layout)
{
    return layout->delimiter == CSV_SPACES || layout->delimiter == '\t' || layout->next.is_first_quoted;
}

/* What speaks for a row being the header, most telling first. */
struct merit {
    size_t scores[6];
};

/* Spaces are the last resort, since titles, names and numbers have them too. */
static size_t rank_of_names(const struct layout *layout)
{
    size_t names = layout->header.texts + layout->header.values;
    return names == 1 ? 1 : layout->delimiter == CSV_SPACES ? 2 : 3;
}

/* Among one delimiter's rows, the header is the first of the widest. Among delimiters, the right one leaves
 * the numbers in the row below in one piece. */
static struct merit merit_of(const struct layout *layout, bool is_among_delimiters)
{
    const struct row_summary *header = &layout->header, *next = &layout->next;
    size_t names = header->texts + header->values;
    size_t known = header->has_known_name ? rank_of_names(layout) : 0;
    size_t slack = layout->delimiter == CSV_SPACES; /* for the "#" of numpy.savetxt */
    bool fits = next->width + slack >= header->count &&
                next->count <= header->width + layout_allows_row_names(layout);
    bool is_text = header->texts >= header->values;
    if (!is_among_delimiters)
        return (struct merit){{known, fits, is_text ? names : 0}};
    return (struct merit){
        {known, fits, next->texts == 0, is_text ? rank_of_names(layout) : 0, next->values, names}};
}

static bool is_better(const struct layout *layout, const struct layout *best, bool is_among_delimiters)
{
    struct merit ours = merit_of(layout, is_among_delimiters), theirs = merit_of(best, is_among_delimiters);
    for (size_t i = 0; i < COUNT_OF(ours.scores); i++)
        if (ours.scores[i] != theirs.scores[i])
            return ours.scores[i] > theirs.scores[i];
    return false;
}

static size_t find_data_above(const struct row_summary *rows, const struct row_summary *header)
{
    for (const struct row_summary *row = rows; row->line < header->line; row++)
        if (row->count >= header->count && row->values > row->texts && !row->values_count_up)
            return row->line;
    return 0;
}

static struct layout find_with(const struct search *search, char delimiter)
{
    struct csv csv;
    struct row_summary rows[MOST_TITLE_ROWS + 2];
    csv_start(&csv, search->text, delimiter);
    rows[0] = summarize_next(&csv, search->known);

    struct layout best = {0};
    for (size_t i = 0; rows[i].line && i <= (search->has_header ? MOST_TITLE_ROWS : 0); i++) {
        rows[i + 1] = summarize_next(&csv, search->known);
        struct layout layout = {delimiter, rows[i], rows[i + 1], 0};
        if (i == 0 || is_better(&layout, &best, false))
            best = layout;
    }
    csv_stop(&csv);
    best.data_line_above = find_data_above(rows, &best.header);
    return best;
}

bool layout_find(struct mapping text, const char *known, bool has_header, struct layout *out)
{
    char *folded = name_fold(has_header ? known : "");
    *out = (struct layout){0};
    for (size_t i = 0; i < COUNT_OF(delimiters); i++) {
        struct layout layout = find_with(&(struct search){text, folded, has_header}, delimiters[i]);
        if (layout.delimiter && (!out->delimiter || is_better(&layout, out, true)))
            *out = layout;
    }
    free(folded);

    if (out->header.width == 1 && out->next.width <= 1)
        out->delimiter = CSV_NO_DELIMITER;
    return out->header.line > 0;
}
