#include "rpc/job/requirements.h"

#include "base/file.h"
#include "base/memory.h"

#include <ctype.h>
#include <fnmatch.h>
#include <iconv.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_FILE_BYTES = 16 << 20 };

#define BLANKS " \t\r"

/* Options that take a path. Any but an editable package is relative to the file that has the option. */
static const struct path_option {
    const char *name, *short_name;
    enum { NAMES_REQUIREMENTS, NAMES_INDEX, NAMES_PACKAGE } kind;
} path_options[] = {
    {"--requirement", "-r", NAMES_REQUIREMENTS}, {"--constraint", "-c", NAMES_REQUIREMENTS},
    {"--find-links", "-f", NAMES_INDEX},         {"--index-url", "-i", NAMES_INDEX},
    {"--extra-index-url", NULL, NAMES_INDEX},    {"--editable", "-e", NAMES_PACKAGE},
};

/* Text */

static bool skip(char **text, const char *prefix)
{
    bool is_there = prefix && strncmp(*text, prefix, strlen(prefix)) == 0;
    *text += is_there ? strlen(prefix) : 0;
    return is_there;
}

static char *trim(char *text, const char *characters)
{
    text += strspn(text, characters);
    for (char *end = text + strlen(text); end > text && strchr(characters, end[-1]);)
        *--end = '\0';
    return text;
}

/* UTF-8, unless a byte order mark says UTF-16. The caller frees the result. */
static char *decode(const struct text *bytes)
{
    char *in = (char *)text_string(bytes);
    if (strncmp(in, "\xFF\xFE", 2) != 0 && strncmp(in, "\xFE\xFF", 2) != 0) {
        skip(&in, "\xEF\xBB\xBF");
        return string_copy(in);
    }

    size_t left = bytes->length, room = 2 * left;
    char *decoded = memory_new(room + 1, 1), *out = decoded;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter != -1) {
        iconv(converter, &in, &left, &out, &room);
        iconv_close(converter);
    }
    return decoded;
}

/* Joins continued lines, and replaces the variables that are set. PWD differs between a job's machines. */
static char *expand(const char *lines)
{
    struct text out = {0};
    for (char *at = (char *)lines; *at;) {
        size_t length = strncmp(at, "${", 2) == 0 ? strcspn(at, "}\n") : 0;
        char *name = length > 0 && at[length] == '}' ? string_format("%.*s", (int)length - 2, at + 2) : NULL;
        const char *value = name && strcmp(name, "PWD") != 0 ? getenv(name) : NULL;
        if (value) {
            text_printf(&out, "%s", value);
            at += length + 1;
        } else if (!skip(&at, "\\\n") && !skip(&at, "\\\r\n")) {
            text_append(&out, at++, 1);
        }
        free(name);
    }
    return text_release(&out);
}

/* Paths */

static char *path_of_url(char *url)
{
    url[strcspn(url, "#")] = '\0';
    char *out = url;
    for (const char *in = url; *in; in++) {
        bool is_escape = *in == '%' && isxdigit((unsigned char)in[1]) && isxdigit((unsigned char)in[2]);
        *out++ = (char)(is_escape ? strtol((char[]){in[1], in[2], '\0'}, NULL, 16) : *in);
        in += is_escape ? 2 : 0;
    }
    *out = '\0';
    return url;
}

/* Returns the path if it exists and is new, borrowed from the scan. `file` is NULL for one that is relative
 * to the scan's folder. */
static const char *add_path(struct requirements_scan *scan, const char *file, char *location)
{
    location = trim(location, BLANKS "\"'");
    if (skip(&location, "file://localhost") || skip(&location, "file://") || skip(&location, "file:"))
        location = path_of_url(location);
    if (fnmatch("?(/)${@(PWD|PROJECT_ROOT)}*", location, FNM_EXTMATCH) == 0) { /* uv's own folder */
        location = strchr(location, '}');
        *location = '.';
        file = NULL;
    }

    char *beside = file ? path_folder(file) : NULL;
    char *path = beside ? path_join(beside, location) : string_copy(location);
    char *whole = path_join(scan->folder, path);
    bool is_new = *location && path_exists(whole) && !strings_have(&scan->paths, path);
    free(whole);
    free(beside);
    if (is_new)
        strings_add(&scan->paths, path);
    else
        free(path);
    return is_new ? path : NULL;
}

/* [NAME @] LOCATION[EXTRAS] [; MARKER]. A bare name is no path, even if a folder has that name. */
static void add_package(struct requirements_scan *scan, char *requirement, bool is_location)
{
    requirement[strcspn(requirement, ";")] = '\0';
    size_t name_length = strcspn(requirement, "@/:");
    is_location |= requirement[name_length] == '@';
    char *location = trim(requirement + (requirement[name_length] == '@' ? name_length + 1 : 0), BLANKS);
    if (fnmatch("*\\[*\\]", location, 0) == 0)
        *strrchr(location, '[') = '\0';
    if (is_location || fnmatch("@(.*|*[/:$]*|*.whl|*.zip|*.tgz|*.tar*)", location, FNM_EXTMATCH) == 0)
        add_path(scan, NULL, location);
}

/* Statements */

/* The files that are yet to be read go to `unread`. */
static void scan_statement(struct requirements_scan *scan, const char *file, char *statement,
                           struct strings *unread)
{
    if (*statement != '-')
        add_package(scan, statement, false);
    for (const struct path_option *option = path_options; option < path_options + COUNT_OF(path_options);
         option++) {
        char *value = statement;
        if (!skip(&value, option->name) && !skip(&value, option->short_name))
            continue;

        value += strspn(value, BLANKS "=");
        if (option->kind == NAMES_PACKAGE) {
            add_package(scan, value, true);
            continue;
        }
        const char *path = add_path(scan, file, value);
        if (path && option->kind == NAMES_REQUIREMENTS)
            strings_add(unread, string_copy(path));
    }
}

/* A statement ends where a comment or a further option begins. */
static size_t statement_length(const char *line)
{
    size_t length = 0;
    while (line[length] && !(isblank((unsigned char)line[length]) &&
                             fnmatch("@(#|--[a-z]|-[a-z][ \t])*", line + length + 1, FNM_EXTMATCH) == 0))
        length++;
    return length;
}

static void scan_text(struct requirements_scan *scan, const char *file, const char *text,
                      struct strings *unread)
{
    char *lines = expand(text);
    text_printf(&scan->text, "%s\n", lines);
    for (char *rest = lines, *line; (line = strsep(&rest, "\r\n"));) {
        while (*(line += strspn(line, BLANKS)) && *line != '#') {
            size_t length = statement_length(line);
            char *statement = string_format("%.*s", (int)length, line);
            scan_statement(scan, file, statement, unread);
            free(statement);
            line += length;
        }
    }
    free(lines);
}

/* Files that include each other may do so under ever longer names. */
static bool was_read(const struct strings *files, size_t index)
{
    for (size_t i = 0; i < index; i++)
        if (paths_are_same_file(files->items[i], files->items[index]))
            return true;
    return false;
}

/* Takes `unread`, which grows as it is read. */
static void scan_files(struct requirements_scan *scan, struct strings *unread)
{
    struct strings wholes = {0};
    for (size_t i = 0; i < unread->count; i++) {
        struct text bytes = {0};
        strings_add(&wholes, path_join(scan->folder, unread->items[i]));
        if (!was_read(&wholes, i) &&
            file_read(wholes.items[i], MAX_FILE_BYTES, &bytes, &(struct error){0}) == STATUS_OK) {
            char *text = decode(&bytes);
            scan_text(scan, unread->items[i], text, unread);
            free(text);
        }
        text_free(&bytes);
    }
    strings_free(&wholes);
    strings_free(unread);
}

void requirements_scan_file(struct requirements_scan *scan, const char *path)
{
    struct strings unread = {0};
    strings_add(&scan->paths, string_copy(path));
    strings_add(&unread, string_copy(path));
    scan_files(scan, &unread);
}

void requirements_scan_lines(struct requirements_scan *scan, const char *lines)
{
    struct strings unread = {0};
    scan_text(scan, NULL, lines, &unread);
    scan_files(scan, &unread);
}

void requirements_scan_free(struct requirements_scan *scan)
{
    strings_free(&scan->paths);
    text_free(&scan->text);
}
