#include "worker/data/table/csv.h"

#include "base/memory.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Those that spreadsheets and web pages leave in cells: the no-break ones and the byte order mark too. */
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
    text_free(&csv->spelling);
}

static bool is_line_end(char c)
{
    return c == '\n' || c == '\r';
}

static bool ends_cell(char c, char delimiter)
{
    return c == delimiter || (c <= '\r' && (is_line_end(c) || (c == '\t' && delimiter == CSV_SPACES)));
}

static const char *skip_blanks(const struct csv *csv, const char *at)
{
    while (at < csv->end && (*at == ' ' || (*at == '\t' && csv->delimiter != '\t')))
        at++;
    return at;
}

/* Reads the cell that a quote opens, unless no quote closes it where a cell can end. */
static bool read_quoted(struct csv *csv, struct cell *out)
{
    const char *text = csv->at + 1, *close = text;
    while ((close = memchr(close, '"', (size_t)(csv->end - close))) && close + 1 < csv->end &&
           close[1] == '"')
        close += 2;
    const char *after = !close                         ? NULL
                        : csv->delimiter == CSV_SPACES ? close + 1
                                                       : skip_blanks(csv, close + 1);
    if (!after || (after < csv->end && !ends_cell(*after, csv->delimiter)))
        return false;

    for (const char *at = text; at < close; at++)
        csv->next_line += *at == '\n' || (*at == '\r' && at[1] != '\n');
    *out = (struct cell){text, (size_t)(close - text), CELL_QUOTED};
    csv->at = after;
    return true;
}

static inline void read_cell(struct csv *csv, struct cell *out)
{
    bool has_quote = csv->at < csv->end && *csv->at == '"';
    if (!has_quote || !read_quoted(csv, out)) {
        const char *at = csv->at;
        while (at < csv->end && !ends_cell(*at, csv->delimiter))
            at++;
        *out = (struct cell){csv->at, (size_t)(at - csv->at), has_quote ? CELL_BADLY_QUOTED : CELL_BARE};
        csv->at = at;
    }
    trim(out);
}

static void read_row(struct csv *csv)
{
    csv->line = csv->next_line++;
    csv->width = csv->count = 0;
    for (bool has_more = true; has_more; csv->at += has_more) {
        if (csv->width == csv->capacity) {
            csv->capacity = 2 * csv->capacity + 16;
            csv->cells = memory_resize(csv->cells, csv->capacity * sizeof *csv->cells);
        }
        struct cell *cell = &csv->cells[csv->width++];
        csv->at = skip_blanks(csv, csv->at);
        read_cell(csv, cell);
        csv->count = cell->length > 0 ? csv->width : csv->count;
        has_more = csv->at < csv->end && !is_line_end(*csv->at);
    }

    const struct cell *last = &csv->cells[csv->width - 1];
    csv->width -= csv->delimiter == CSV_SPACES && last->length == 0 && last->quoting == CELL_BARE;
    csv->at += csv->at < csv->end && *csv->at == '\r';
    csv->at += csv->at < csv->end && *csv->at == '\n';
}

bool csv_next(struct csv *csv)
{
    for (csv->count = 0; csv->count == 0 && csv->at < csv->end;)
        read_row(csv);
    return csv->count > 0;
}

const char *csv_spell(struct csv *csv, struct cell cell)
{
    text_truncate(&csv->spelling, 0);
    char *start = text_extend(&csv->spelling, cell.length), *to = start;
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
