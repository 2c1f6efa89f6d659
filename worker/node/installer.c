#include "worker/node/installer.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/process.h"
#include "rpc/files/blobs.h"
#include "rpc/job/requirements.h"
#include "worker/node/base_python.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* These variables of uv's name files, as those options do. */
static void scan_variables(struct requirements_scan *scan)
{
    static const struct {
        const char *name, *option, *separator;
    } variables[] = {
        {"UV_FIND_LINKS", "-f", ","},      {"UV_CONSTRAINT", "-c", " "},       {"UV_OVERRIDE", "-c", " "},
        {"UV_EXCLUDE", "-c", " "},         {"UV_BUILD_CONSTRAINT", "-c", " "}, {"UV_CONFIG_FILE", "-f", ""},
        {"UV_INDEX", "-i", " "},           {"UV_DEFAULT_INDEX", "-i", ""},     {"UV_INDEX_URL", "-i", ""},
        {"UV_EXTRA_INDEX_URL", "-i", " "},
    };
    for (size_t i = 0; i < COUNT_OF(variables); i++) {
        const char *value = getenv(variables[i].name);
        char *copy = value ? string_copy(value) : NULL;
        for (char *rest = copy, *path; (path = strsep(&rest, variables[i].separator));) {
            char *line = string_format("%s %s", variables[i].option, path);
            requirements_scan_lines(scan, line);
            free(line);
        }
        free(copy);
    }
}

static void describe_requirements(const char *file, struct strings *words)
{
    struct requirements_scan scan = {.folder = "."};
    const char *packages = getenv(INSTALLER_PACKAGES_VARIABLE);
    if (*file)
        requirements_scan_file(&scan, file);
    requirements_scan_lines(&scan, packages ? packages : "");
    scan_variables(&scan);

    strings_add(words, string_format("--file=%s", file));
    strings_add(words, string_format("--digest=%s", digest_of(text_string(&scan.text)).hex));
    for (size_t i = 0; i < scan.paths.count; i++)
        strings_add(words, string_format("--path=%s", scan.paths.items[i]));
    requirements_scan_free(&scan);
}

static void exec_python(const char *python, const char *cache_home, const char *file, char *const *command,
                        struct error *err)
{
    struct strings words = {0};
    strings_add(&words, string_copy(python));
    strings_add(&words, string_copy("-B"));
    strings_add(&words, path_in_library("installer"));
    strings_add(&words, string_format("--cache-home=%s", cache_home));
    describe_requirements(file, &words);
    if (path_names_python(command[0]))
        strings_add(&words, string_copy("--is-python"));
    strings_add(&words, string_copy("--"));
    for (; *command; command++)
        strings_add(&words, string_copy(*command));
    strings_add(&words, NULL);

    execvp(python, words.items);
    error_format_errno(err, "start %s", python);
    strings_free(&words);
}

void installer_exec(const char *cache_home, const char *file, char *const *command)
{
    struct error err = {"there is no python3 on the PATH; set TROUPE_PYTHON to the Python that they are for"};
    char *python = base_python_choose(command);
    if (python)
        exec_python(python, cache_home, file, command, &err);
    dprintf(PROCESS_EXTRA_FD, INSTALLER_FAILED "%s", err.message);
    free(python);
}
