#include "scheduler/state/last_output.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "base/string_list.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#define TRACEBACK "Traceback (most recent call last):"

enum { KEPT_BYTES = 16 << 10, LAST_LINES = 10, TRACEBACK_LINES = 40, LINE_BYTES = 400 };

bool last_output_add(struct text *kept, const void *bytes, size_t size)
{
    size_t overlap = size_min(kept->length, strlen(TRACEBACK) - 1), from = kept->length - overlap;
    text_append(kept, bytes, size);
    bool has_traceback = memmem(text_string(kept) + from, overlap + size, TRACEBACK, strlen(TRACEBACK));
    if (kept->length > (size_t)2 * KEPT_BYTES)
        text_consume(kept, kept->length - KEPT_BYTES);
    return has_traceback;
}

/* As a terminal leaves it: a progress bar's last state, with no colours. */
static char *clean_line(const char *line, const char *end)
{
    struct text clean = {0};
    for (const char *c = line; c < end; c++) {
        if (*c == '\r' && c + 1 < end)
            text_truncate(&clean, 0);
        else if (*c == '\033' && c[1] == '[')
            c += 2 + strspn(c + 2, "0123456789;?");
        else if (*c == '\t' || !iscntrl((unsigned char)*c))
            text_append(&clean, c, 1);
    }
    text_shorten(&clean, LINE_BYTES);
    return text_release(&clean);
}

static struct strings split_lines(const struct text *kept)
{
    struct strings lines = {0};
    for (const char *line = text_string(kept), *end = line + kept->length; line < end;) {
        const char *newline = memchr(line, '\n', (size_t)(end - line)), *stop = newline ? newline : end;
        strings_add(&lines, clean_line(line, stop));
        line = stop + 1;
    }
    return lines;
}

/* PyTorch puts "[rank3]: " before each line of a traceback. */
static const char *without_rank(const char *line)
{
    return fnmatch("\\[rank+([0-9])]: *", line, FNM_EXTMATCH) == 0 ? strchr(line, ' ') + 1 : line;
}

static bool is_unindented(const char *line)
{
    return *without_rank(line) && !isspace((unsigned char)*without_rank(line));
}

/* The line after the frames of the last traceback, which begin at *header; or the count of lines. */
static size_t find_exception(const struct strings *lines, size_t *header)
{
    size_t at = lines->count;
    while (at > 0 && !strstr(lines->items[at - 1], TRACEBACK))
        at--;
    *header = at - (at > 0);
    while (at > 0 && at < lines->count && !is_unindented(lines->items[at]))
        at++;
    return at > 0 ? at : lines->count;
}

static bool names_error(const char *line)
{
    return strstr(line, "ERROR") ||
           fnmatch("*@(error|fatal|critical):*", line, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}

static void quote_lines(const struct strings *lines, size_t first, size_t end, struct text *out)
{
    for (size_t i = first; i < end; i++)
        text_printf(out, "%s\n", lines->items[i]);
}

/* The last lines follow a traceback too, since the program may have gone on from it. */
static struct excerpt excerpt_of(const struct text *kept, bool has_traceback)
{
    struct strings lines = split_lines(kept);
    size_t first = 0, key = has_traceback ? find_exception(&lines, &first) : lines.count, end = lines.count;
    while (end > 0 && !*lines.items[end - 1])
        end--;

    struct text shown = {0};
    size_t last = end - size_min(end, LAST_LINES);
    if (key < lines.count) {
        size_t quoted = size_min(end, key + LAST_LINES);
        quote_lines(&lines, size_max(first, quoted - size_min(quoted, TRACEBACK_LINES)), quoted, &shown);
        text_printf(&shown, "%s", last > quoted ? "...\n" : "");
        last = size_max(last, quoted);
    }
    quote_lines(&lines, last, end, &shown);

    bool ends_in_error = end > 0 && names_error(lines.items[end - 1]);
    key = key < lines.count && !ends_in_error ? key : end - 1;
    struct excerpt excerpt = {text_release(&shown),
                              string_copy(end > 0 ? without_rank(lines.items[key]) : ""), ends_in_error};
    strings_free(&lines);
    return excerpt;
}

struct excerpt last_output_excerpt(const struct text *output, const struct text *errors, bool has_traceback)
{
    struct excerpt both[] = {excerpt_of(errors, has_traceback), excerpt_of(output, has_traceback)};
    bool takes_output =
        errors->length == 0 || (!has_traceback && both[1].names_error && !both[0].names_error);
    free(both[!takes_output].lines);
    free(both[!takes_output].summary);
    return both[takes_output];
}
