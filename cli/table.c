#include "cli/table.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "rpc/proto/json.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static void blank_controls(struct text *text, const char *spared)
{
    for (size_t i = 0; i < text->length; i++)
        if (iscntrl((unsigned char)text->data[i]) && !strchr(spared, text->data[i]))
            text->data[i] = ' ';
}

static void add_cell(struct table *table, struct text cell)
{
    blank_controls(&cell, "");
    strings_add(&table->cells, text_release(&cell));
}

struct table table_with_header(const char *titles)
{
    struct table table = {0};
    for (size_t length; *titles; titles += length + (titles[length] != '\0'), table.columns++) {
        length = strcspn(titles, "\t");
        table_add(&table, "%.*s", (int)length, titles);
    }
    return table;
}

void table_add(struct table *table, const char *format, ...)
{
    struct text cell = {0};
    va_list arguments;
    va_start(arguments, format);
    text_vprintf(&cell, format, arguments);
    va_end(arguments);
    add_cell(table, cell);
}

void table_add_short(struct table *table, const char *text, size_t length)
{
    struct text cell = {0};
    text_append(&cell, text, strlen(text));
    text_shorten(&cell, length);
    add_cell(table, cell);
}

/* In characters of UTF-8. */
static size_t width_of(const char *cell)
{
    size_t width = 0;
    for (; *cell; cell++)
        width += (*cell & 0xC0) != 0x80;
    return width;
}

void table_print(struct table *table)
{
    char *const *cells = table->cells.items;
    size_t *widths = memory_new(table->columns, sizeof *widths);
    for (size_t i = 0; i < table->cells.count; i++)
        widths[i % table->columns] = size_max(widths[i % table->columns], width_of(cells[i]));

    for (size_t i = 0, gap = 0; i < table->cells.count; i++) {
        size_t column = i % table->columns;
        if (*cells[i]) /* a row does not end in spaces */
            printf("%*s%s", (int)gap, "", cells[i]);
        gap = (*cells[i] ? 0 : gap) + widths[column] - width_of(cells[i]) + 2;
        if (column + 1 == table->columns) {
            putchar('\n');
            gap = 0;
        }
    }
    free(widths);
    strings_free(&table->cells);
}

void print_plain(const char *format, ...)
{
    struct text line = {0};
    va_list arguments;
    va_start(arguments, format);
    text_vprintf(&line, format, arguments);
    va_end(arguments);
    blank_controls(&line, "\t\n");
    puts(text_string(&line));
    text_free(&line);
}

void print_json_list(void *const *messages, size_t count)
{
    struct text json = {0};
    for (size_t i = 0; i < count; i++) {
        text_printf(&json, "%s", i ? ",\n " : "");
        message_write_json(messages[i], &json);
    }
    printf("[%s]\n", text_string(&json));
    text_free(&json);
}

struct short_string format_date(double unix_seconds, bool has_seconds)
{
    struct short_string date = {"?"};
    struct tm local;
    if (localtime_r(&(time_t){(time_t)unix_seconds}, &local))
        strftime(date.string, sizeof date.string, has_seconds ? "%F %T" : "%F %R", &local);
    return date;
}
