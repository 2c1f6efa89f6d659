/* `troupe plugin`, with its verbs `inspect` and `list`. */
#include "plugins/loader/plugin.h"

#include "base/backtrace.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/plugin_search.h"
#include "cli/plugin_new.h"
#include "cli/plugin_test.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* As a job would name it. The caller frees it. */
static char *location_of(const char *typed)
{
    bool is_file = strchr(typed, '.') || strchr(typed, '/') || (path_exists(typed) && !path_is_folder(typed));
    return is_file ? path_absolute(typed) : string_copy(typed);
}

static enum status inspect(const char *location, struct error *err)
{
    struct plugin plugin;
    enum status status = plugin_load(location, NULL, &plugin, err);
    if (status != STATUS_OK)
        return status;

    const troupe_plugin *entry = plugin.entry;
    printf("%s, ABI %d.%d (this troupe has %d.%d)\n", plugin.title.string, entry->abi_major, entry->abi_minor,
           TROUPE_ABI_MAJOR, TROUPE_ABI_MINOR);
    for (uint32_t i = 0; i < entry->hook_count; i++)
        printf("  %-26s %s\n", entry->hooks[i].name, entry->hooks[i].signature);
    return STATUS_OK;
}

/* Listing */

/* What a job gets for that name, if it wants a plugin of that kind. The caller frees it. */
static char *find(const struct plugin_kind *kind, const char *name)
{
    char *stock = plugin_search_stock(kind->name, name);
    return stock ? stock : plugin_search_path(name);
}

static void print_plugin(const char *folder, const char *name, bool is_stock)
{
    struct plugin plugin;
    struct error err;
    char *path = plugin_search_folder(folder, name);
    if (plugin_load(path, NULL, &plugin, &err) != STATUS_OK) {
        printf("%-20s %-9s %-4s %s\n", name, "-", "-", err.message);
        free(path);
        return;
    }

    char *found = find(plugin.kind, name);
    bool is_hidden = found && !paths_are_same_file(found, path);
    printf("%-20s %-9s %d.%-2d %s%s%s\n", name, plugin.kind->name, plugin.entry->abi_major,
           plugin.entry->abi_minor, is_stock ? "stock" : path, is_hidden ? ", hidden by " : "",
           is_hidden ? found : "");
    free(found);
    free(path);
}

/* Loading a library runs its code, which may end the process. */
static void print_plugin_in_child(const char *folder, const char *name, bool is_stock)
{
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        print_plugin(folder, name, is_stock);
        fflush(stdout);
        _exit(0);
    }
    int wait_status = -1;
    if (child < 0 || waitpid(child, &wait_status, 0) < 0 || wait_status != 0)
        printf("%-20s %-9s %-4s %s, but it could not be loaded\n", name, "-", "-", folder);
}

static void print_folder(const char *folder, bool is_stock)
{
    struct strings names = {0};
    plugin_list_names(folder, &names);
    for (size_t i = 0; i < names.count; i++)
        print_plugin_in_child(folder, names.items[i], is_stock);
    strings_free(&names);
}

static enum status list(void)
{
    printf("%-20s %-9s %-4s %s\n", "NAME", "KIND", "ABI", "FROM");
    for (const struct plugin_kind *const *kind = plugin_kinds; *kind; kind++) {
        char *folder = plugin_stock_folder((*kind)->name);
        print_folder(folder, true);
        free(folder);
    }

    struct strings folders = {0};
    plugin_list_folders(&folders);
    for (size_t i = 0; i < folders.count; i++) {
        if (!path_is_folder(folders.items[i]))
            fprintf(stderr, "warning: " PLUGIN_PATH_VARIABLE " has %s, which is not a folder\n",
                    folders.items[i]);
        print_folder(folders.items[i], false);
    }
    strings_free(&folders);
    return STATUS_OK;
}

/* The command */

static enum status run_plugin(const struct arguments *arguments, struct error *err)
{
    const char *verb = arguments->operands[0], *operand = arguments->operands[1];
    bool is_test = operand && strcmp(verb, "test") == 0;
    bool has_more = arguments->values[FLAG_SET] || (operand && arguments->operands[2]);
    backtrace_watch_alone();
    if (!operand && !has_more && strcmp(verb, "list") == 0)
        return list();
    if (operand && !has_more && strcmp(verb, "new") == 0)
        return plugin_create_project(operand, err);
    if (!is_test && !(operand && !has_more && strcmp(verb, "inspect") == 0))
        return error_set(err, STATUS_INVALID, "usage: troupe plugin %s", command_plugin.usage);

    char *location = location_of(operand);
    enum status status =
        is_test ? plugin_test(location, arguments->operands + 2, &arguments->lists[FLAG_SET], err)
                : inspect(location, err);
    free(location);
    return status;
}

const struct command command_plugin = {
    .name = "plugin",
    .usage = "new NAME | list | inspect PLUGIN\n"
             "       troupe plugin test PLUGIN [OPTION=VALUE]... [--set KEY=VALUE]...",
    .summary = "starts, lists, inspects and tests plugins",
    .details =
        "`new` writes a folder with a callback, a Makefile and a small job that uses it.\n"
        "`list` shows the stock plugins, and those in the folders of " PLUGIN_PATH_VARIABLE ".\n"
        "`inspect` loads a plugin, by its path or its name, and prints its version, hooks and signatures.\n"
        "`test` runs a callback with those options on a tiny job, undisturbed and then through a kill, a resize\n"
        "and a resume. It says what differed, and then exits with 1. --set changes that job.",
    .flags = TAKES(SET),
    .operand_count = 1,
    .takes_more_operands = true,
    .run = run_plugin,
};
