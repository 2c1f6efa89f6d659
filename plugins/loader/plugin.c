#include "plugins/loader/plugin.h"

#include "base/crash_context.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/plugin_search.h"
#include "base/spelling.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void offer_folder(const char *folder, struct spelling *spelling)
{
    struct strings names = {0};
    plugin_list_names(folder, &names);
    for (size_t i = 0; i < names.count; i++)
        spelling_offer(spelling, names.items[i]);
    strings_free(&names);
}

static void offer_stock(const struct plugin_kind *kind, struct spelling *spelling)
{
    char *folder = plugin_stock_folder(kind->name);
    offer_folder(folder, spelling);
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

/* A version that we do not know is refused before its other fields are trusted. */
static const struct plugin_kind *kind_claimed(const troupe_plugin *entry)
{
    bool is_readable = entry->abi_major == TROUPE_ABI_MAJOR && entry->size == sizeof *entry && entry->kind;
    for (const struct plugin_kind *const *kind = plugin_kinds; is_readable && *kind; kind++)
        if (strcmp(entry->kind, (*kind)->name) == 0)
            return *kind;
    return plugin_kinds[0];
}

static enum status bind_entry(const troupe_plugin *entry, const struct plugin_kind *kind, struct plugin *out,
                              struct error *err)
{
    *out = (struct plugin){.kind = kind ? kind : kind_claimed(entry)};
    enum status status = hook_table_bind(entry, out->kind, &out->table, err);
    if (status == STATUS_OK) {
        out->entry = entry;
        snprintf(out->title.string, sizeof out->title.string, "%s %s", out->kind->name, entry->name);
    }
    return status;
}

static enum status refuse_library(const char *why, struct error *err)
{
    error_format(err, "cannot load %s", why);
    if (strstr(why, strerror(ENOENT))) /* the plugin itself is there */
        error_advise(err, "on a cluster, name the libraries that a plugin brings in the job's `files`");
    return STATUS_INVALID;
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

    crash_context_enter(strrchr(path, '/') + 1, NULL); /* its constructors run */
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    crash_context_leave();
    if (!library)
        return refuse_library(dlerror(), err);

    const troupe_plugin *entry = dlsym(library, "troupe_entry");
    if (!entry)
        return error_set(err, STATUS_INVALID,
                         "%s is not a troupe plugin: it has no TROUPE_CALLBACK, TROUPE_MODEL or TROUPE_ACTOR",
                         path);

    status = bind_entry(entry, plugin->kind, plugin, err);
    return status == STATUS_OK ? status : error_wrap(err, status, "%s", path);
}

static enum status refuse_name(const char *name, const struct plugin_kind *wanted, struct error *err)
{
    struct spelling spelling = {.typed = name};
    for (const struct plugin_kind *const *kind = plugin_kinds; *kind; kind++)
        if (!wanted || wanted == *kind)
            offer_stock(*kind, &spelling);
    struct strings folders = {0};
    plugin_list_folders(&folders);
    for (size_t i = 0; i < folders.count; i++)
        offer_folder(folders.items[i], &spelling);

    error_format(err, "%s is neither a path nor a stock %s, nor in " PLUGIN_PATH_VARIABLE,
                 format_quoted(name).string, wanted ? wanted->name : "plugin");
    spelling_advise(&spelling, folders.count > 0 ? "found" : "stock", err);
    strings_free(&folders);
    return STATUS_INVALID;
}

static enum status load_by_name(const char *name, struct plugin *plugin, struct error *err)
{
    char *path = NULL;
    for (const struct plugin_kind *const *kind = plugin_kinds; !path && *kind; kind++)
        if (!plugin->kind || plugin->kind == *kind)
            path = plugin_search_stock((*kind)->name, name);
    path = path ? path : plugin_search_path(name);

    enum status status = path ? load_file(path, plugin, err) : refuse_name(name, plugin->kind, err);
    free(path);
    return status;
}

enum status plugin_load(const char *location, const struct plugin_kind *kind, struct plugin *out,
                        struct error *err)
{
    *out = (struct plugin){.kind = kind};
    return strchr(location, '/') ? load_file(location, out, err) : load_by_name(location, out, err);
}

bool plugin_create(struct plugin *plugin, const struct plugin_options *options)
{
    plugin_create_hook create = (plugin_create_hook)plugin->table.common[TROUPE_ID_create].function;
    crash_context_enter(plugin->title.string, "create");
    bool good = plugin_options_apply(options, create, &plugin->self, &plugin->options);
    crash_context_leave();
    return good;
}

void plugin_enter(const struct plugin *plugin, int hook)
{
    crash_context_enter(plugin->title.string, plugin->kind->hooks[hook].name);
}

enum status plugin_leave(const struct plugin *plugin, int hook, struct call_result *call_result,
                         troupe_status returned, struct error *err)
{
    crash_context_leave();
    enum status status = call_result_take(call_result, returned, err);
    if (status == STATUS_FAILED)
        error_prefix(err, "%s: hook %s", plugin->title.string, plugin->kind->hooks[hook].name);
    return status;
}

void plugin_destroy(struct plugin *plugin)
{
    typedef troupe_status(*destroy_hook) TROUPE_ARGS_DESTROY;
    destroy_hook destroy = (destroy_hook)plugin->table.common[TROUPE_ID_destroy].function;
    crash_context_enter(plugin->title.string, "destroy");
    if (destroy && plugin->self)
        destroy(plugin->self);
    crash_context_leave();
    plugin->self = NULL;
    requested_options_free(&plugin->options);
}
