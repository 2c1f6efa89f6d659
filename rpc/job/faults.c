#include "rpc/job/faults.h"

#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_LINES = 50 };

void faults_excuse(struct faults *faults, const char *key)
{
    *APPEND(faults->keys, faults->key_count) = string_copy(key);
}

static void add(struct faults *faults, int line, const char *key, const char *format, va_list arguments)
{
    faults_excuse(faults, key);
    if (++faults->count > MOST_LINES + 1)
        return;

    struct text *lines = &faults->lines;
    if (lines->length > 0)
        text_printf(lines, "\n");
    if (faults->count > MOST_LINES) {
        text_printf(lines, "... and more");
        return;
    }

    size_t begin = lines->length;
    if (line == LINE_COMMAND)
        text_printf(lines, "--set: ");
    else if (faults->file && line > 0)
        text_printf(lines, "%s:%d: ", faults->file, line);
    else if (faults->file)
        text_printf(lines, "%s: ", faults->file);
    if (*key)
        text_printf(lines, "%.200s: ", key);
    text_vprintf(lines, format, arguments);

    for (size_t i = begin; i < lines->length; i++) /* one fault, one line, whatever the input held */
        if ((unsigned char)lines->data[i] < ' ')
            lines->data[i] = '?';
}

void faults_add(struct faults *faults, const char *key, const char *format, ...)
{
    const char *rest;
    int line = faults->document ? node_descend(faults->document, key, &rest)->line : 0;

    va_list arguments;
    va_start(arguments, format);
    add(faults, line, key, format, arguments);
    va_end(arguments);
}

void faults_add_at(struct faults *faults, int line, const char *key, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    add(faults, line, key, format, arguments);
    va_end(arguments);
}

static bool encloses(const char *outer, const char *inner)
{
    size_t length = strlen(outer);
    return strncmp(outer, inner, length) == 0 && (length == 0 || !inner[length] || inner[length] == '.');
}

bool faults_touch(const struct faults *faults, const char *key)
{
    for (size_t i = 0; i < faults->key_count; i++)
        if (encloses(faults->keys[i], key) || encloses(key, faults->keys[i]))
            return true;
    return false;
}

enum status faults_status(const struct faults *faults, struct error *err)
{
    return faults->count == 0 ? STATUS_OK : error_set(err, STATUS_INVALID, "%s", text_string(&faults->lines));
}

void faults_free(struct faults *faults)
{
    for (size_t i = 0; i < faults->key_count; i++)
        free(faults->keys[i]);
    free(faults->keys);
    node_destroy(faults->document);
    text_free(&faults->lines);
    *faults = (struct faults){0};
}
