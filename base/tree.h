/* Directory trees. Names are relative to the tree's root, and links are never followed. */
#pragma once

#include "base/error.h"
#include "base/string_list.h"

#include <stdbool.h>
#include <sys/stat.h>

/* Gets a folder before what is in it, and returns whether to go inside. */
typedef bool tree_visitor(void *context, const char *name, const struct stat *info);

/* Visits `start` and what is below it, or with "" what is below the root. An entry that is missing, or
 * vanishes meanwhile, is skipped. So is one that cannot be read, but then the walk fails at its end. */
enum status tree_walk(const char *root, const char *start, tree_visitor *visit, void *context,
                      struct error *err);

/* Resolves names that come from another machine, so that no link made by an earlier name can lead out of the
 * root. Nobody else may change the tree meanwhile. It is ready when zeroed but for `root`, which it
 * borrows. */
struct tree {
    const char *root;
    char *checked; /* the latest folder that was found to be a real one */
};

/* The path of a name, which the caller frees. NULL if something on the way to it is not a folder. */
char *tree_find(struct tree *tree, const char *name);

/* Whether the name, or a folder on the way to it, is a link. */
bool tree_has_link(const char *root, const char *name);

/* As tree_find, but creates the parent folders, replacing whatever else has their names. */
enum status tree_prepare(struct tree *tree, const char *name, char **path, struct error *err);

/* Renames `source` to the name, and removes what had it. */
enum status tree_move_in(struct tree *tree, const char *name, const char *source, struct error *err);

/* Removes the name and all that is below it. */
void tree_remove(struct tree *tree, const char *name);

void tree_free(struct tree *tree);

/* Fills `to` with hard links to the files of `from`, or with copies where links are not possible. `skips`,
 * which may be NULL, leaves names out. */
enum status tree_link(const char *from, const char *to, tree_visitor *skips, void *context,
                      struct error *err);

/* Syncs those files and folders, which are all on one file system, to the disk. */
enum status paths_sync(const struct strings *paths, struct error *err);
