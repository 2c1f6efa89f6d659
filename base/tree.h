/* A folder with all that is below it, where names are relative to that root and links are never followed. */
#pragma once

#include "base/error.h"
#include "base/string_list.h"

#include <stdbool.h>
#include <sys/stat.h>

/* Gets a folder before what is in it, and returns whether to go inside. */
typedef bool tree_visitor(void *context, const char *name, const struct stat *info);

/* Visits `start` and what is below it, or with "" what is below the root. What is not there, or vanishes
 * meanwhile, is passed over. What cannot be read is too, and then the walk fails at its end. */
enum status tree_walk(const char *root, const char *start, tree_visitor *visit, void *context,
                      struct error *err);

/* For names that come from another machine: no link that an earlier one made can lead them out of the root.
 * Nobody else may change the tree meanwhile. Zeroed but for `root`, which it borrows, it is ready. */
struct tree {
    const char *root;
    char *checked; /* the latest folder that was found to be a real one */
};

/* The path of a name, which the caller frees. NULL if something on the way to it is not a folder. */
char *tree_find(struct tree *tree, const char *name);

/* The same, but makes the folders on the way, in the place of whatever else has their names. */
enum status tree_prepare(struct tree *tree, const char *name, char **path, struct error *err);

/* Renames `source` to the name, and removes what had it. */
enum status tree_move_in(struct tree *tree, const char *name, const char *source, struct error *err);

/* With all that is below it. */
void tree_remove(struct tree *tree, const char *name);

void tree_free(struct tree *tree);

/* Fills `to` with hard links to the files of `from`, or where that cannot be with copies. `skips`, which may
 * be NULL, leaves names out. */
enum status tree_link(const char *from, const char *to, tree_visitor *skips, void *context,
                      struct error *err);

/* Puts those files and folders, all of one file system, on the disk. */
enum status paths_sync(const struct strings *paths, struct error *err);
