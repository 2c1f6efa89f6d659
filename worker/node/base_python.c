#include "worker/node/base_python.h"

#include "base/file.h"
#include "base/memory.h"

#include <fnmatch.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

bool path_names_python(const char *path)
{
    return fnmatch("python*([0-9.])?(t)", basename(path), FNM_EXTMATCH) == 0;
}

static bool is_program(const char *path)
{
    return access(path, X_OK) == 0 && !path_is_folder(path);
}

/* As a shell would. NULL if there is none. */
static char *find_program(const char *name)
{
    if (strchr(name, '/'))
        return is_program(name) ? string_copy(name) : NULL;

    const char *variable = getenv("PATH");
    char *folders = string_copy(variable ? variable : "/bin:/usr/bin"), *path = NULL;
    for (char *rest = folders, *folder; !path && (folder = strsep(&rest, ":"));) {
        path = path_join(*folder ? folder : ".", name);
        if (!is_program(path)) {
            free(path);
            path = NULL;
        }
    }
    free(folders);
    return path;
}

static char *find_python(const char *word)
{
    return path_names_python(word) ? find_program(word) : NULL;
}

static char *find_python_between(const char *line, const char *separators)
{
    char *words = string_copy(line), *python = NULL;
    for (char *rest = words, *word; !python && (word = strsep(&rest, separators));)
        python = find_python(word);
    free(words);
    return python;
}

/* Among the words of a shell's line. A path in quotes may have spaces. */
static char *find_python_in(const char *line)
{
    char *python = find_python_between(line, "'\"");
    return python ? python : find_python_between(line, " \t\n'\";");
}

/* After "#!", the Python may follow env, or be on the next line, where pip puts a path that is long. */
static char *find_python_of_script(const char *name)
{
    char head[PATH_MAX] = "", *script = find_program(name);
    if (script)
        file_read_at(script, 0, head, sizeof head - 1);
    free(script);
    if (strncmp(head, "#!", 2) != 0)
        return NULL;

    char *end = head + strcspn(head, "\n");
    if (strncmp(end, "\n'''exec'", strlen("\n'''exec'")) == 0)
        end += 1 + strcspn(end + 1, "\n");
    *end = '\0';
    return find_python_in(head + 2);
}

/* Where nobody has set it, the command that pip installs sets it to its own Python. A command that does not
 * ask for that one would not have used it. */
static bool follows_variable(char *const *command, const char *chosen)
{
    const char *by_default = getenv("TROUPE_DEFAULT_PYTHON");
    bool follows = !by_default || strcmp(chosen, by_default) != 0;
    for (char *const *word = command; *word; word++)
        follows |= strstr(*word, "TROUPE_PYTHON") != NULL;
    return follows;
}

char *base_python_choose(char *const *command)
{
    if (path_names_python(command[0]))
        return string_copy(command[0]);

    const char *chosen = getenv("TROUPE_PYTHON");
    char *python = find_python_of_script(command[0]);
    if (!python && chosen && *chosen && follows_variable(command, chosen))
        return string_copy(chosen);
    for (char *const *word = command + 1; !python && *word; word++)
        python = find_python(*word);
    for (char *const *word = command + 1; !python && *word; word++)
        python = find_python_in(*word);
    python = python ? python : find_program("python3");
    return python ? python : find_program("python");
}
