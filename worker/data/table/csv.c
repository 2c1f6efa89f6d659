#include "worker/data/table/csv.h"

#include "base/memory.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define EACH_BYTE UINT64_C(0x0101010101010101)

/* The white space that spreadsheets and web pages leave in cells, with no-break spaces and the byte order
 * mark. */
static const char *const spaces[] = {" ",        "\t",           "\r",           "\n",
                                     "\xC2\xA0", "\xE2\x80\xAF", "\xE2\x80\x8B", "\xEF\xBB\xBF"};

static size_t space_at_edge(const char *cell, size_t size, bool at_end)
{
    for (size_t i = 0; i < COUNT_OF(spaces); i++) {
        size_t length = strlen(spaces[i]);
        if (length <= size && memcmp(at_end ? cell + size - length : cell, spaces[i], length) == 0)
            return length;
    }
    return 0;
}

static bool is_visible_ascii(char c)
{
    return c > ' ' && c < 0x7F;
}

static inline void trim(struct cell *cell)
{
    if (cell->length == 0 ||
        (is_visible_ascii(*cell->text) && is_visible_ascii(cell->text[cell->length - 1])))
        return;
    for (size_t length; (length = space_at_edge(cell->text, cell->length, false)); cell->length -= length)
        cell->text += length;
    for (size_t length; (length = space_at_edge(cell->text, cell->length, true));)
        cell->length -= length;
}

void csv_start(struct csv *csv, struct mapping text, char delimiter)
{
    const char *start = (const char *)text.bytes;
    *csv = (struct csv){.at = start, .end = start + text.size, .delimiter = delimiter, .next_line = 1};
}

void csv_stop(struct csv *csv)
{
    free(csv->cells);
    text_free(&csv->string);
}

static bool is_line_end(char c)
{
    return c == '\n' || c == '\r';
}

static bool ends_cell(char c, char delimiter)
{
    return c == delimiter || (c <= '\r' && (is_line_end(c) || (c == '\t' && delimiter == CSV_SPACES)));
}

/* The bytes of a word that are below `limit`, as their high bits. Only the first mark is reliable. */
static uint64_t mark_bytes_below(uint64_t word, unsigned char limit)
{
    return (word - EACH_BYTE * limit) & ~word & EACH_BYTE * 0x80;
}

/* Looks at eight bytes at a time, since a loop over each would mispredict the length of every cell. */
static inline const char *find_cell_end(const char *at, const char *end, char delimiter)
{
    for (uint64_t word; end - at >= (ptrdiff_t)sizeof word;) {
        memcpy(&word, at, sizeof word);
        uint64_t marks = mark_bytes_below(word ^ EACH_BYTE * (unsigned char)delimiter, 1) |
                         mark_bytes_below(word, '\r' + 1);
        if (marks) {
            at += __builtin_ctzll(marks) / CHAR_BIT;
            if (*at == delimiter)
                return at;
            break;
        }
        at += sizeof word;
    }
    while (at < end && !ends_cell(*at, delimiter))
        at++;
    return at;
}

static inline const char *skip_blanks(const char *at, const char *end, char delimiter)
{
    while (at < end && (*at == ' ' || (*at == '\t' && delimiter != '\t')))
        at++;
    return at;
}

/* Reads the cell that a quote opens, and returns its end. NULL if no quote closes it where a cell can end. */
static const char *read_quoted(struct csv *csv, const char *quote, struct cell *out)
{
    const char *text = quote + 1, *close = text, *end = csv->end;
    while ((close = memchr(close, '"', (size_t)(end - close))) && close + 1 < end && close[1] == '"')
        close += 2;
    if (!close)
        return NULL;
    const char *after =
        csv->delimiter == CSV_SPACES ? close + 1 : skip_blanks(close + 1, end, csv->delimiter);
    if (after < end && !ends_cell(*after, csv->delimiter))
        return NULL;

    for (const char *at = text; at < close; at++)
        csv->next_line += *at == '\n' || (*at == '\r' && at[1] != '\n');
    *out = (struct cell){text, (size_t)(close - text), CELL_QUOTED};
    return after;
}

/* Returns its end. */
static inline const char *read_cell(struct csv *csv, const char *at, struct cell *out)
{
    bool begins_plainly = at<csv->end && * at> '"';
    at = begins_plainly ? at : skip_blanks(at, csv->end, csv->delimiter);
    bool has_quote = !begins_plainly && at < csv->end && *at == '"';
    const char *after = has_quote ? read_quoted(csv, at, out) : NULL;
    if (!after) {
        after = find_cell_end(at, csv->end, csv->delimiter);
        *out = (struct cell){at, (size_t)(after - at), has_quote ? CELL_BADLY_QUOTED : CELL_BARE};
    }
    trim(out);
    return after;
}

static void read_row(struct csv *csv)
{
    csv->line = csv->next_line++;
    size_t width = 0, filled = 0;
    const char *at = csv->start = csv->at;
    for (;; at++) {
        if (width == csv->capacity) {
            csv->capacity = 2 * csv->capacity + 16;
            csv->cells = memory_resize(csv->cells, csv->capacity * sizeof *csv->cells);
        }
        struct cell *cell = &csv->cells[width++];
        at = read_cell(csv, at, cell);
        filled = cell->length > 0 ? width : filled;
        if (at == csv->end || is_line_end(*at))
            break;
    }

    const struct cell *last = &csv->cells[width - 1];
    csv->width = width - (csv->delimiter == CSV_SPACES && last->length == 0 && last->quoting == CELL_BARE);
    csv->filled = filled;
    at += at < csv->end && *at == '\r';
    csv->at = at + (at < csv->end && *at == '\n');
}

bool csv_next(struct csv *csv)
{
    while (csv->at < csv->end) {
        read_row(csv);
        if (csv->filled > 0 ||
            (csv->keeps_empty_rows && (csv->width > 1 || csv->delimiter == CSV_NO_DELIMITER)))
            return true;
    }
    return false;
}

void csv_skip_to_line(struct csv *csv, size_t line)
{
    while (csv_next(csv) && csv->line < line)
        continue;
}

bool csv_joins_rows(const struct csv *csv)
{
    enum { MIN_COMMAS = 6 }; /* ordinary prose often lines up fewer commas by chance */
    if (csv->next_line == csv->line + 1 || csv->width < 2)
        return false;

    size_t in_line = 0, in_all = 0;
    for (const char *at = csv->start; at < csv->at; at++) {
        in_line += *at == csv->delimiter;
        bool ends_line = is_line_end(*at) ? at > csv->start && !is_line_end(at[-1]) : at + 1 == csv->at;
        if (ends_line && in_line != csv->width - 1)
            return false;
        in_all += ends_line ? in_line : 0;
        in_line = ends_line ? 0 : in_line;
    }
    return csv->delimiter != ',' || in_all >= MIN_COMMAS;
}

const char *csv_cell_string(struct csv *csv, struct cell cell)
{
    text_truncate(&csv->string, 0);
    char *start = text_extend(&csv->string, cell.length), *to = start;
    for (const char *at = cell.text, *end = at + cell.length; at < end; at++) {
        at += at + 1 < end && (*at == '\r' ? at[1] == '\n' : *at == '"' && cell.quoting == CELL_QUOTED);
        *to++ = (char)(*at == '\r' ? '\n' : *at);
    }
    *to = '\0';
    return start;
}

/* A signed number is no formula. */
static bool looks_like_formula(const char *cell)
{
    char *end;
    bool is_number = isfinite(strtod(cell, &end)) && !*end;
    return *cell && strchr("=+-@\t\r", *cell) && !is_number;
}

void csv_append_cell(struct text *out, const char *cell)
{
    const char *quote = strpbrk(cell, ",;\t\"\r\n") ? "\"" : "";
    text_printf(out, "%s%s", quote, looks_like_formula(cell) ? "'" : "");
    for (const char *c = cell; *c; c++)
        text_append(out, *c == '"' ? "\"\"" : c, *c == '"' ? 2 : 1);
    text_printf(out, "%s", quote);
}
