#include "base/path.h"

#include "base/memory.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

bool path_exists(const char *path)
{
    struct stat info;
    return lstat(path, &info) == 0;
}

bool path_is_folder(const char *path)
{
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

bool paths_are_same_file(const char *a, const char *b)
{
    struct stat left, right;
    return stat(a, &left) == 0 && stat(b, &right) == 0 && left.st_dev == right.st_dev &&
           left.st_ino == right.st_ino;
}

const char *path_below(const char *folder, const char *path)
{
    size_t length = strlen(folder);
    return strncmp(path, folder, length) == 0 && path[length] == '/' ? path + length + 1 : NULL;
}

bool path_lies_within(const char *path, const char *folder)
{
    char *at = string_copy(path), *real;
    while (!(real = realpath(at, NULL)))
        at[strrchr(at, '/') == at ? 1 : strrchr(at, '/') - at] = '\0';

    bool is_within = false;
    for (char *end = real + strlen(real); end && end > real; end = strrchr(real, '/')) {
        *end = '\0';
        is_within |= paths_are_same_file(real, folder);
    }
    free(real);
    free(at);
    return is_within;
}

bool path_is_confined(const char *path)
{
    for (const char *name = path;; name++) {
        size_t length = strcspn(name, "/");
        if (length <= 2 && strspn(name, ".") == length) /* empty, "." or ".." */
            return false;
        name += length;
        if (!*name)
            return true;
    }
}

char *path_join(const char *folder, const char *path)
{
    if (path[0] == '/')
        return string_copy(path);
    while (path[0] == '.' && path[1] == '/')
        path += 1 + strspn(path + 1, "/");

    size_t length = strlen(folder);
    return string_format("%s%s%s", folder, length > 0 && folder[length - 1] == '/' ? "" : "/", path);
}

char *path_absolute(const char *path)
{
    char *here = getcwd(NULL, 0);
    char *absolute = path_join(here ? here : ".", path);
    free(here);
    return absolute;
}

char *path_folder(const char *path)
{
    const char *slash = strrchr(path, '/');
    if (!slash)
        return string_copy(".");
    return string_format("%.*s", slash == path ? 1 : (int)(slash - path), path);
}

const char *path_temporary(void)
{
    const char *chosen = getenv("TMPDIR");
    return chosen && *chosen ? chosen : access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
}

static const char *own_program = "/proc/self/exe";

void path_set_program(const char *path)
{
    own_program = path;
}

char *path_of_program(void)
{
    char *path = realpath(own_program, NULL);
    return path ? path : string_copy(program_invocation_name);
}

char *path_installed(const char *path)
{
    char *program = path_of_program(), *bin = path_folder(program), *prefix = path_folder(bin);
    char *installed = path_join(prefix, path);
    free(prefix);
    free(bin);
    free(program);
    return installed;
}

char *path_in_library(const char *name)
{
    char *library = path_installed("lib/troupe"), *path = path_join(library, name);
    free(library);
    return path;
}
