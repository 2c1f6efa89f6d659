#include "base/plugin_search.h"

#include "base/file.h"
#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

/* Loading a library runs its code, so one that does not even name a plugin's symbol is not taken for one. */
static bool is_plugin(const char *path)
{
    static const char symbol[] = "troupe_entry";
    struct mapping file = {0};
    bool has_symbol = file_map(path, &file, &(struct error){0}) == STATUS_OK &&
                      memmem(file.bytes, file.size, symbol, sizeof symbol);
    file_unmap(&file);
    return has_symbol;
}

char *plugin_search_folder(const char *folder, const char *name)
{
    static const char *const prefixes[] = {"", "lib"};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++) {
        char *path = string_format("%s/%s%s.so", folder, prefixes[i], name);
        if (path_exists(path))
            return path;
        free(path);
    }
    return NULL;
}

char *plugin_stock_folder(const char *kind)
{
    char *name = string_format("%ss", kind), *folder = path_in_library(name);
    free(name);
    return folder;
}

char *plugin_search_stock(const char *kind, const char *name)
{
    char *folder = plugin_stock_folder(kind), *path = plugin_search_folder(folder, name);
    free(folder);
    return path;
}

void plugin_list_folders(struct strings *out)
{
    const char *value = getenv(PLUGIN_PATH_VARIABLE);
    char *copy = string_copy(value ? value : ""), *rest;
    for (const char *folder = strtok_r(copy, ":", &rest); folder; folder = strtok_r(NULL, ":", &rest))
        strings_add(out, path_absolute(folder));
    free(copy);
}

char *plugin_search_path(const char *name)
{
    struct strings folders = {0};
    plugin_list_folders(&folders);
    char *path = NULL;
    for (size_t i = 0; !path && i < folders.count; i++)
        path = plugin_search_folder(folders.items[i], name);
    strings_free(&folders);
    return path;
}

void plugin_list_names(const char *folder, struct strings *names)
{
    struct strings files = {0};
    folder_list(folder, "?*.so", &files);
    for (size_t i = 0; i < files.count; i++) {
        const char *file = files.items[i],
                   *stem = strncmp(file, "lib", 3) == 0 && file[3] != '.' ? file + 3 : file;
        char *path = path_join(folder, file),
             *name = string_format("%.*s", (int)(strlen(stem) - strlen(".so")), stem);
        if (!strings_have(names, name) && is_plugin(path))
            strings_add(names, name);
        else
            free(name);
        free(path);
    }
    strings_free(&files);
}

void plugin_path_make_absolute(void)
{
    struct strings folders = {0};
    struct text value = {0};
    plugin_list_folders(&folders);
    for (size_t i = 0; i < folders.count; i++)
        text_printf(&value, "%s%s", i ? ":" : "", folders.items[i]);
    if (folders.count > 0)
        setenv(PLUGIN_PATH_VARIABLE, value.data, true);
    text_free(&value);
    strings_free(&folders);
}
