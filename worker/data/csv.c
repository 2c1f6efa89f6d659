#include "worker/data/csv.h"

#include "base/memory.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Those that spreadsheets and web pages leave in cells: the no-break ones and the byte order mark too. */
static const char *const spaces[] = {" ",        "\t",           "\r",           "\n",
                                     "\xC2\xA0", "\xE2\x80\xAF", "\xE2\x80\x8B", "\xEF\xBB\xBF"};

static size_t space_at_edge(const char *cell, size_t size, bool at_end)
{
    unsigned char edge = size ? (unsigned char)cell[at_end ? size - 1 : 0] : 'x';
    for (size_t i = 0; (edge <= ' ' || edge >= 0x80) && i < COUNT_OF(spaces); i++) {
        size_t length = strlen(spaces[i]);
        if (length <= size && memcmp(at_end ? cell + size - length : cell, spaces[i], length) == 0)
            return length;
    }
    return 0;
}

static void take_cell(void *bytes, size_t size, void *context)
{
    struct csv *csv = context;
    const char *cell = bytes;
    for (size_t length; (length = space_at_edge(cell, size, false)); size -= length)
        cell += length;
    for (size_t length; (length = space_at_edge(cell, size, true));)
        size -= length;

    text_append(&csv->offsets, &csv->cells.length, sizeof(size_t));
    char *copy = text_extend(&csv->cells, size + 1);
    for (size_t i = 0; i < size; i++)
        copy[i] = (char)(cell[i] ? cell[i] : '?'); /* which would hide the rest */
    copy[size] = '\0';
    if (size > 0)
        csv->count = csv->offsets.length / sizeof(size_t);
}

static void end_row(int terminator, void *context)
{
    (void)terminator;
    ((struct csv *)context)->has_row = true;
}

void csv_start(struct csv *csv, struct mapping text, char delimiter)
{
    *csv = (struct csv){.rest = text};
    csv_init(&csv->parser, CSV_REPALL_NL);
    csv_set_delim(&csv->parser, (unsigned char)delimiter);
    csv_set_blk_size(&csv->parser, 1 << 20);
}

void csv_stop(struct csv *csv)
{
    csv_free(&csv->parser);
    text_free(&csv->cells);
    text_free(&csv->offsets);
}

/* libcsv does not count lines, so it gets one at a time. */
static void feed_line(struct csv *csv)
{
    const unsigned char *start = csv->rest.bytes, *end = start + csv->rest.size, *at = start;
    while (at < end && *at != '\n' && *at != '\r')
        at++;
    at += at < end && *at == '\r';
    at += at < end && *at == '\n';

    csv_parse(&csv->parser, start, (size_t)(at - start), take_cell, end_row, csv);
    if (at == end)
        csv_fini(&csv->parser, take_cell, end_row, csv);
    csv->rest = (struct mapping){at, (size_t)(end - at)};
    csv->lines_read++;
}

bool csv_next(struct csv *csv)
{
    for (csv->count = 0; csv->count == 0 && csv->rest.size > 0;) {
        text_truncate(&csv->cells, 0);
        text_truncate(&csv->offsets, 0);
        csv->line = csv->lines_read + 1;
        for (csv->has_row = false; !csv->has_row && csv->rest.size > 0;)
            feed_line(csv);
    }
    return csv->count > 0;
}

const char *csv_cell(const struct csv *csv, size_t index)
{
    return index < csv->count ? csv->cells.data + ((const size_t *)(void *)csv->offsets.data)[index] : "";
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
    char *text = string_format("%s%s", looks_like_formula(cell) ? "'" : "", cell);
    size_t size = strlen(text), quoted = csv_write(NULL, 0, text, size);
    if (strpbrk(text, ",;\t\"\r\n"))
        csv_write(text_extend(out, quoted), quoted, text, size);
    else
        text_append(out, text, size);
    free(text);
}
