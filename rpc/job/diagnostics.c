#include "rpc/job/diagnostics.h"

#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_LINES = 50 };

void diagnostics_suppress(struct diagnostics *diagnostics, const char *key)
{
    *APPEND(diagnostics->keys, diagnostics->key_count) = string_copy(key);
}

static void add(struct diagnostics *diagnostics, int line, const char *key, const char *format,
                va_list arguments)
{
    diagnostics_suppress(diagnostics, key);
    if (++diagnostics->count > MAX_LINES + 1)
        return;

    struct text *lines = &diagnostics->lines;
    if (lines->length > 0)
        text_printf(lines, "\n");
    if (diagnostics->count > MAX_LINES) {
        text_printf(lines, "... and more");
        return;
    }

    size_t begin = lines->length;
    if (line == LINE_COMMAND)
        text_printf(lines, "--set: ");
    else if (diagnostics->file && line > 0)
        text_printf(lines, "%s:%d: ", diagnostics->file, line);
    else if (diagnostics->file && strncmp(key, "--", 2) != 0) /* a flag is in no file */
        text_printf(lines, "%s: ", diagnostics->file);
    if (*key)
        text_printf(lines, "%.200s: ", key);
    text_vprintf(lines, format, arguments);

    for (size_t i = begin; i < lines->length; i++) /* one line for each error, whatever the input held */
        if ((unsigned char)lines->data[i] < ' ')
            lines->data[i] = '?';
}

void diagnostics_add(struct diagnostics *diagnostics, const char *key, const char *format, ...)
{
    const char *rest;
    int line = diagnostics->document ? node_descend(diagnostics->document, key, &rest)->line : 0;

    va_list arguments;
    va_start(arguments, format);
    add(diagnostics, line, key, format, arguments);
    va_end(arguments);
}

void diagnostics_add_at(struct diagnostics *diagnostics, int line, const char *key, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    add(diagnostics, line, key, format, arguments);
    va_end(arguments);
}

static bool encloses(const char *outer, const char *inner)
{
    size_t length = strlen(outer);
    return strncmp(outer, inner, length) == 0 && (length == 0 || !inner[length] || inner[length] == '.');
}

bool diagnostics_cover(const struct diagnostics *diagnostics, const char *key)
{
    for (size_t i = 0; i < diagnostics->key_count; i++)
        if (encloses(diagnostics->keys[i], key) || encloses(key, diagnostics->keys[i]))
            return true;
    return false;
}

enum status diagnostics_status(const struct diagnostics *diagnostics, struct error *err)
{
    return diagnostics->count == 0 ? STATUS_OK
                                   : error_set(err, STATUS_INVALID, "%s", text_string(&diagnostics->lines));
}

void diagnostics_free(struct diagnostics *diagnostics)
{
    for (size_t i = 0; i < diagnostics->key_count; i++)
        free(diagnostics->keys[i]);
    free(diagnostics->keys);
    node_destroy(diagnostics->document);
    text_free(&diagnostics->lines);
    *diagnostics = (struct diagnostics){0};
}
