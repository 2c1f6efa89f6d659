/* One loaded instance of a plugin. */
#pragma once

#include "base/error.h"
#include "base/text.h"
#include "plugins/loader/call_result.h"
#include "plugins/loader/options.h"
#include "plugins/loader/table.h"

struct plugin {
    const troupe_plugin *entry;
    const struct plugin_kind *kind;
    struct short_string title; /* as "callback report" */
    struct hook_table table;
    struct requested_options options; /* those that create asked for */
    void *self;
};

/* `location` is a path if it has a slash, and otherwise a name for base/plugin_search.h. The library stays
 * loaded for the life of the process, so that its threads and exit handlers keep their code. With no
 * `kind`, it may be of any. */
enum status plugin_load(const char *location, const struct plugin_kind *kind, struct plugin *out,
                        struct error *err);

/* Runs the create hook. Returns whether there was no error. */
bool plugin_create(struct plugin *plugin, const struct plugin_options *options);

/* Around every other call of a hook, so that a crash names it. plugin_leave returns the call's status, and
 * its error names the plugin and the hook. */
void plugin_enter(const struct plugin *plugin, int hook);
enum status plugin_leave(const struct plugin *plugin, int hook, struct call_result *call_result,
                         troupe_status returned, struct error *err);

/* Runs the destroy hook. Accepts a zeroed plugin. */
void plugin_destroy(struct plugin *plugin);

/* Appends the names of the stock plugins of one kind, with commas. */
void plugin_list_stock(const struct plugin_kind *kind, struct text *out);
