#include "rpc/files/entry.h"

#include "base/file.h"
#include "rpc/proto/message.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

FileEntry *entry_describe(const char *name, const char *path, const struct stat *info)
{
    FileEntry *entry = message_create(&file_entry__descriptor);
    entry->name = string_copy(name);
    entry->mode = info->st_mode & ACCESSPERMS;
    entry->modified = timespec_nanoseconds(info->st_mtim);
    if (S_ISREG(info->st_mode)) {
        entry->bytes = (uint64_t)info->st_size;
    } else if (S_ISDIR(info->st_mode)) {
        entry->kind = FILE_KIND__FOLDER;
    } else {
        char target[PATH_MAX];
        ssize_t length = readlink(path, target, sizeof target);
        entry->kind = FILE_KIND__LINK;
        entry->target = length > 0 ? string_format("%.*s", (int)length, target) : string_copy(".");
    }
    return entry;
}

bool entry_matches(const FileEntry *a, const FileEntry *b)
{
    if (a->kind != b->kind || a->kind != FILE_KIND__REGULAR)
        return a->kind == b->kind && strcmp(a->target, b->target) == 0;
    return a->bytes == b->bytes && a->modified == b->modified && (a->mode | S_IRUSR) == (b->mode | S_IRUSR);
}

struct dates {
    struct timespec accessed_and_modified[2];
};

static struct dates dates_of(const FileEntry *entry)
{
    int64_t billion = 1000000000, nanoseconds = (entry->modified % billion + billion) % billion;
    return (struct dates){
        {{.tv_nsec = UTIME_OMIT}, {(entry->modified - nanoseconds) / billion, nanoseconds}}};
}

/* Some file systems have no modes or dates to set, and the contents matter more. */
enum status entry_apply(const FileEntry *entry, int fd, const char *path, struct error *err)
{
    mode_t mode = (entry->mode & ACCESSPERMS) | (entry->kind == FILE_KIND__FOLDER ? S_IRWXU : S_IRUSR);
    bool is_set = fchmod(fd, mode) == 0 && futimens(fd, dates_of(entry).accessed_and_modified) == 0;
    return is_set || errno == EPERM || errno == ENOTSUP
               ? STATUS_OK
               : error_set_errno(err, STATUS_FAILED, "write %s", path);
}

enum status entry_place(struct tree *tree, const FileEntry *entry, const char *staged, struct error *err)
{
    if (entry->kind == FILE_KIND__REGULAR)
        return tree_move_in(tree, entry->name, staged, err);

    char *path;
    struct stat info;
    enum status status = tree_prepare(tree, entry->name, &path, err);
    bool is_folder = entry->kind == FILE_KIND__FOLDER;
    if (status == STATUS_OK && !(is_folder && lstat(path, &info) == 0 && S_ISDIR(info.st_mode))) {
        path_remove(path);
        if ((is_folder ? mkdir(path, S_IRWXU) : symlink(entry->target, path)) != 0)
            status = error_set_errno(err, STATUS_FAILED, "write %s", path);
        utimensat(AT_FDCWD, path, dates_of(entry).accessed_and_modified, AT_SYMLINK_NOFOLLOW);
    }
    free(path);
    return status;
}

enum status entry_place_copy(struct tree *tree, const FileEntry *entry, int from, struct error *err)
{
    char *path;
    enum status status = tree_prepare(tree, entry->name, &path, err);
    if (status != STATUS_OK)
        return status;

    int to = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    status = to >= 0 ? file_copy(from, to, path, err) : error_set_errno(err, STATUS_FAILED, "write %s", path);
    if (status == STATUS_OK)
        status = entry_apply(entry, to, path, err);
    if (to >= 0)
        close(to);
    free(path);
    return status;
}

void entry_finish_folder(struct tree *tree, const FileEntry *entry)
{
    char *path = entry->kind == FILE_KIND__FOLDER ? tree_find(tree, entry->name) : NULL;
    int fd = path ? open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC) : -1;
    if (fd >= 0) {
        entry_apply(entry, fd, path, &(struct error){0});
        close(fd);
    }
    free(path);
}

void entry_free(void *entry)
{
    message_free(entry);
}
