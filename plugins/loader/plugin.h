/* One loaded instance of a plugin. */
#pragma once

#include "base/error.h"
#include "base/text.h"
#include "plugins/loader/options.h"
#include "plugins/loader/table.h"

struct plugin {
    const char *name; /* as the plugin calls itself */
    const struct plugin_kind *kind;
    struct hook_table table;
    void *self;
};

/* `location` is a path if it has a slash, and otherwise names a stock plugin. The library stays
 * loaded for the life of the process, so that its threads and exit handlers keep their code. */
enum status plugin_load(const char *location, const struct plugin_kind *kind, struct plugin *out,
                        struct error *err);

/* Runs the create hook. Returns whether nothing was blamed. */
bool plugin_create(struct plugin *plugin, const struct plugin_options *options);

/* Runs the destroy hook. Accepts a zeroed plugin. */
void plugin_destroy(struct plugin *plugin);

/* Appends the names of the stock plugins of one kind, with commas. */
void plugin_list_stock(const struct plugin_kind *kind, struct text *out);
