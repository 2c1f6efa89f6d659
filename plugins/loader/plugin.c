#include "plugins/loader/plugin.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/spelling.h"

#include <dirent.h>
#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char *stock_folder(const struct plugin_kind *kind)
{
    char *name = string_format("%ss", kind->name), *folder = path_in_library(name);
    free(name);
    return folder;
}

static void offer_stock(const struct plugin_kind *kind, struct spelling *spelling)
{
    char *folder = stock_folder(kind);
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, NULL, alphasort);
    for (int i = 0; i < count; i++) {
        char *suffix = strrchr(entries[i]->d_name, '.');
        if (suffix && strcmp(suffix, ".so") == 0) {
            *suffix = '\0';
            spelling_offer(spelling, entries[i]->d_name);
        }
        free(entries[i]);
    }
    free(entries);
    free(folder);
}

void plugin_list_stock(const struct plugin_kind *kind, struct text *out)
{
    struct spelling spelling = {.typed = ""};
    offer_stock(kind, &spelling);
    text_append(out, spelling.known.data, spelling.known.length);
    text_free(&spelling.known);
}

/* dlopen maps what the headers promise, and dies of SIGBUS if the file is shorter. */
static bool is_truncated(struct mapping file)
{
    const ElfW(Ehdr) *header = (const void *)file.bytes;
    if (file.size < sizeof *header || memcmp(header->e_ident, ELFMAG, SELFMAG) != 0)
        return false; /* dlopen says what it is */

    for (size_t i = 0, at = header->e_phoff; i < header->e_phnum; i++, at += sizeof(ElfW(Phdr))) {
        ElfW(Phdr) segment;
        if (at > file.size - sizeof segment)
            return true;
        memcpy(&segment, file.bytes + at, sizeof segment);
        if (segment.p_offset > file.size || segment.p_filesz > file.size - segment.p_offset)
            return true;
    }
    return false;
}

static enum status load_file(const char *path, struct plugin *plugin, struct error *err)
{
    struct mapping file;
    enum status status = file_map(path, &file, err); /* dlopen explains badly, and hangs on a FIFO */
    if (status != STATUS_OK)
        return status;
    bool truncated = is_truncated(file);
    file_unmap(&file);
    if (truncated)
        return error_set(err, STATUS_INVALID, "%s: the library is truncated", path);

    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return error_set(err, STATUS_INVALID, "cannot load %s", dlerror());

    const troupe_plugin *entry = dlsym(library, "troupe_entry");
    if (!entry)
        return error_set(err, STATUS_INVALID,
                         "%s is not a troupe plugin: it has no TROUPE_CALLBACK or TROUPE_MODEL", path);

    status = hook_table_bind(entry, plugin->kind, &plugin->table, err);
    if (status != STATUS_OK)
        return error_wrap(err, status, "%s", path);
    plugin->name = entry->name;
    return STATUS_OK;
}

static enum status load_stock(const char *name, struct plugin *plugin, struct error *err)
{
    char *folder = stock_folder(plugin->kind), *path = string_format("%s/%s.so", folder, name);
    enum status status = STATUS_INVALID;
    if (access(path, F_OK) == 0) {
        status = load_file(path, plugin, err);
    } else {
        struct spelling spelling = {.typed = name};
        offer_stock(plugin->kind, &spelling);
        error_format(err, "%s is neither a path nor a stock %s", phrase_quoted(name).string,
                     plugin->kind->name);
        spelling_advise(&spelling, "stock", err);
    }
    free(path);
    free(folder);
    return status;
}

enum status plugin_load(const char *location, const struct plugin_kind *kind, struct plugin *out,
                        struct error *err)
{
    *out = (struct plugin){.kind = kind};
    return strchr(location, '/') ? load_file(location, out, err) : load_stock(location, out, err);
}

bool plugin_create(struct plugin *plugin, const struct plugin_options *options)
{
    plugin_create_hook create = (plugin_create_hook)plugin->table.common[TROUPE_ID_create].function;
    return plugin_options_serve(options, create, &plugin->self);
}

void plugin_destroy(struct plugin *plugin)
{
    typedef troupe_status(*destroy_hook) TROUPE_ARGS_DESTROY;
    destroy_hook destroy = (destroy_hook)plugin->table.common[TROUPE_ID_destroy].function;
    if (destroy && plugin->self)
        destroy(plugin->self);
    plugin->self = NULL;
}
