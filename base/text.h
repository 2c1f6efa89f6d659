/* A growing string, which may hold any bytes. A zeroed one is empty and ready. */
#pragma once

#include "base/error.h"

#include <stdarg.h>
#include <stddef.h>

struct text {
    char *data; /* NULL until something is added; always followed by a NUL */
    size_t length, capacity;
};

void text_append(struct text *text, const void *bytes, size_t length);
void text_printf(struct text *text, const char *format, ...) PRINTF_LIKE(2);
void text_vprintf(struct text *text, const char *format, va_list arguments);

/* Adds `length` bytes for the caller to fill. */
void *text_extend(struct text *text, size_t length);

/* Drops the first `length` bytes. */
void text_consume(struct text *text, size_t length);

/* Keeps the first `length` bytes. */
void text_truncate(struct text *text, size_t length);

/* If it is longer than that, cuts it there, between characters of UTF-8, and adds "...". */
void text_shorten(struct text *text, size_t length);

/* Never NULL. Borrowed until the text next changes. */
const char *text_string(const struct text *text);

/* Leaves the text empty and ready. */
void text_free(struct text *text);

/* Empties it, and returns what it held, which is never NULL. The caller frees that. */
char *text_release(struct text *text);

/* Appends a space unless the text is empty, and then the word, quoted if a shell would not take it as it is.
 */
void text_add_shell_word(struct text *text, const char *word);

/* Short strings returned by value, for use inside one call of printf. */
struct short_string {
    char string[96];
};

struct short_string format_bytes(size_t bytes);                     /* "1.5 MiB" */
struct short_string format_duration(double seconds);                /* "90s", "2h": as a job file has it */
struct short_string format_shape(const size_t *shape, size_t rank); /* "[3, 4]" */
struct short_string format_quoted(const char *input);               /* shortened, and safe for a terminal */
struct short_string format_number(double number); /* the shortest that reads back the same */
