#include "base/tree.h"

#include "base/file.h"
#include "base/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Above this many paths, one syncfs is quicker: it also waits for other programs' writes, but waits for the
 * disk only once. */
enum { MAX_SINGLE_SYNCS = 64 };

enum status tree_walk(const char *root, const char *start, tree_visitor *visit, void *context,
                      struct error *err)
{
    char *top = string_format("%s/%s", root, start);
    size_t prefix = strlen(root) + 1;
    FTS *walk = memory_require(fts_open((char *[]){top, NULL}, FTS_PHYSICAL | FTS_NOCHDIR, NULL));

    enum status status = STATUS_OK;
    for (FTSENT *entry; (entry = fts_read(walk));) {
        int kind = entry->fts_info;
        bool is_unreadable = kind == FTS_DNR || kind == FTS_NS || kind == FTS_ERR;
        if (is_unreadable && entry->fts_errno != ENOENT && entry->fts_errno != ENOTDIR)
            status =
                error_set(err, STATUS_FAILED, "read %s: %s", entry->fts_path, strerror(entry->fts_errno));
        if (is_unreadable || kind == FTS_DP || entry->fts_pathlen <= prefix)
            continue;
        if (!visit(context, entry->fts_path + prefix, entry->fts_statp))
            fts_set(walk, entry, FTS_SKIP);
    }
    fts_close(walk);
    free(top);
    return status;
}

static bool is_real_folder(const char *path, bool makes_it)
{
    struct stat info;
    if (lstat(path, &info) == 0 && S_ISDIR(info.st_mode))
        return true;
    if (makes_it)
        unlink(path);
    return makes_it && mkdir(path, 0777) == 0;
}

static char *path_within(struct tree *tree, const char *name, bool makes_folders)
{
    errno = EINVAL;
    if (!path_is_confined(name))
        return NULL;

    char *path = string_format("%s/%s", tree->root, name), *folder = path_folder(path);
    bool is_known = tree->checked && strcmp(tree->checked, folder) == 0;
    bool is_good = is_known || !makes_folders || path_exists(tree->root) || mkdir(tree->root, 0777) == 0 ||
                   folder_create(tree->root, &(struct error){0}) == STATUS_OK;
    for (char *slash = path + strlen(tree->root); !is_known && is_good && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        is_good = is_real_folder(path, makes_folders);
        *slash = '/';
    }

    /* A look-up does not create a missing root, so its folder may not exist. */
    free(tree->checked);
    tree->checked =
        is_good && (is_known || makes_folders || path_exists(folder)) ? string_copy(folder) : NULL;
    free(folder);
    if (is_good)
        return path;
    free(path);
    return NULL;
}

char *tree_find(struct tree *tree, const char *name)
{
    return path_within(tree, name, false);
}

bool tree_has_link(const char *root, const char *name)
{
    struct stat info;
    bool has_link = false;
    char *path = string_format("%s/%s", root, name);
    for (char *end = path + strlen(path); !has_link && end > path + strlen(root); end = strrchr(path, '/')) {
        *end = '\0';
        has_link = lstat(path, &info) == 0 && S_ISLNK(info.st_mode);
    }
    free(path);
    return has_link;
}

enum status tree_prepare(struct tree *tree, const char *name, char **path, struct error *err)
{
    *path = path_within(tree, name, true);
    return *path ? STATUS_OK : error_set_errno(err, STATUS_FAILED, "write %s/%s", tree->root, name);
}

enum status tree_move_in(struct tree *tree, const char *name, const char *source, struct error *err)
{
    char *path;
    enum status status = tree_prepare(tree, name, &path, err);
    if (status == STATUS_OK && rename(source, path) != 0) {
        if (errno == EISDIR || errno == ENOTDIR ||
            errno == ENOTEMPTY) /* rename only replaces like with like */
            path_remove(path);
        if (rename(source, path) != 0)
            status = error_set_errno(err, STATUS_FAILED, "write %s", path);
    }
    free(path);
    return status;
}

void tree_remove(struct tree *tree, const char *name)
{
    char *path = tree_find(tree, name);
    if (path && unlink(path) != 0 && errno != ENOENT)
        path_remove(path);
    free(path);
}

void tree_free(struct tree *tree)
{
    free(tree->checked);
    tree->checked = NULL;
}

struct link_walk {
    const char *from;
    struct tree to;
    tree_visitor *skips;
    void *context;
    enum status status;
    struct error *err;
};

static bool link_entry(void *context, const char *name, const struct stat *info)
{
    struct link_walk *link_walk = context;
    if (link_walk->status != STATUS_OK ||
        (link_walk->skips && link_walk->skips(link_walk->context, name, info)))
        return false;

    char *source = path_join(link_walk->from, name), *target;
    link_walk->status = tree_prepare(&link_walk->to, name, &target, link_walk->err);
    if (link_walk->status == STATUS_OK && S_ISDIR(info->st_mode))
        mkdir(target, info->st_mode);
    else if (link_walk->status == STATUS_OK)
        link_walk->status = file_link(source, target, link_walk->err);
    free(target);
    free(source);
    return true;
}

enum status tree_link(const char *from, const char *to, tree_visitor *skips, void *context, struct error *err)
{
    struct link_walk link_walk = {from, {.root = to}, skips, context, .err = err};
    enum status status = tree_walk(from, "", link_entry, &link_walk, err);
    tree_free(&link_walk.to);
    return status == STATUS_OK ? link_walk.status : status;
}

enum status paths_sync(const struct strings *paths, struct error *err)
{
    bool uses_syncfs = paths->count > MAX_SINGLE_SYNCS;
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < (uses_syncfs ? 1 : paths->count); i++) {
        int fd = open(paths->items[i], O_RDONLY | O_CLOEXEC);
        if (fd < 0 || ((uses_syncfs ? syncfs(fd) : fsync(fd)) != 0 && errno != EINVAL /* unsupported */))
            status = error_set_errno(err, STATUS_FAILED, "write %s", paths->items[i]);
        if (fd >= 0)
            close(fd);
    }
    return status;
}
