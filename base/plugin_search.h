/* Finds a plugin by its bare name: among the stock ones, and then in the folders of TROUPE_PLUGIN_PATH, as
 * NAME.so or libNAME.so. Nothing here loads one. */
#pragma once

#include "base/string_list.h"

#define PLUGIN_PATH_VARIABLE "TROUPE_PLUGIN_PATH"

/* In a submitted job's working directory: those that it has brought from there. */
#define PLUGIN_UPLOADS ".troupe-plugins"

/* The caller frees each result. `kind` is as "callback". The last three give NULL if there is no such plugin.
 */
char *plugin_stock_folder(const char *kind);
char *plugin_search_folder(const char *folder, const char *name);
char *plugin_search_stock(const char *kind, const char *name);
char *plugin_search_path(const char *name);

/* The folders of the variable, as absolute paths. */
void plugin_list_folders(struct strings *out);

/* Adds the bare name of each plugin in the folder that `names` lacks. Other libraries are passed over. */
void plugin_list_names(const char *folder, struct strings *names);

/* Makes the variable mean the same to the processes that we start in other folders. */
void plugin_path_make_absolute(void);
