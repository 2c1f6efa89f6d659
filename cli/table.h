/* What the listings print with. Others' text must neither break a row nor act on the terminal. */
#pragma once

#include "base/string_list.h"
#include "base/text.h"

/* Zeroed but for `columns`, it is empty. Cells are added row by row. */
struct table {
    size_t columns;
    struct strings cells;
};

/* `titles` has a tab between each two. */
struct table table_with_header(const char *titles);

void table_add(struct table *table, const char *format, ...) PRINTF_LIKE(2);

/* Cuts a text that is over that many bytes. */
void table_add_short(struct table *table, const char *text, size_t length);

/* Frees it. */
void table_print(struct table *table);

/* As printf, with a newline, but no control character other than tabs and newlines gets through. */
void print_plain(const char *format, ...) PRINTF_LIKE(1);

/* Prints one JSON array. */
void print_json_list(void *const *messages, size_t count);

/* In local time, as "2027-01-31 09:00". */
struct short_string format_date(double unix_seconds, bool has_seconds);
