#include "cli/trace.h"

#include "base/file.h"
#include "rpc/job/outputs.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define OPENING "{\"traceEvents\": [\n"

static bool holds_something_else(const char *path)
{
    char start[sizeof OPENING] = "";
    FILE *file = file_size(path) > 0 ? fopen(path, "re") : NULL;
    bool differs = file && !(fgets(start, sizeof start, file) && strcmp(start, OPENING) == 0);
    if (file)
        fclose(file);
    return differs;
}

enum status trace_check(const char *path, struct error *err)
{
    if (!path)
        return STATUS_OK;
    if (holds_something_else(path))
        return error_set(err, STATUS_INVALID, "--trace: %s exists, and only an earlier trace is overwritten",
                         path);

    bool existed = path_exists(path);
    FILE *file = path_prepare(path, err) == STATUS_OK ? fopen(path, "ae") : NULL;
    if (!file)
        return error_set_errno(err, STATUS_INVALID, "--trace: %s", path);
    fclose(file);
    if (!existed)
        unlink(path);
    return STATUS_OK;
}

static void copy_lines(FILE *from, FILE *to)
{
    char *line = NULL;
    size_t capacity = 0;
    const char *separator = "";
    for (ssize_t length; (length = getline(&line, &capacity, from)) > 0 && line[length - 1] == '\n';
         separator = ",\n")
        fprintf(to, "%s%.*s", separator, (int)length - 1, line);
    free(line);
}

enum status trace_export(const char *folder, const char *path, enum status status, struct error *err)
{
    if (holds_something_else(path)) /* the job has written it since */
        return status == STATUS_OK ? trace_check(path, err) : status;

    char *lines = path_join(folder, OUTPUT_TRACE_LINES);
    FILE *from = fopen(lines, "re"), *to = from ? fopen(path, "we") : NULL;
    free(lines);
    bool is_written = false;
    if (to) {
        fputs(OPENING, to);
        copy_lines(from, to);
        fputs("\n]}\n", to);
        is_written = !ferror(to);
        is_written &= fclose(to) == 0;
    }
    if (status == STATUS_OK && !is_written)
        status = error_set_errno(err, STATUS_FAILED, "the job succeeded, but --trace: %s", path);
    if (from)
        fclose(from);
    return status;
}
