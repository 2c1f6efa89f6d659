#include "base/folder.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "base/path.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum status folder_create(const char *path, struct error *err)
{
    char *prefix = string_format("%s/", path);
    enum status status = STATUS_OK;
    for (char *slash = strchr(prefix + 1, '/'); slash && status == STATUS_OK;
         slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        struct stat info;
        if (mkdir(prefix, 0777) != 0 &&
            (errno != EEXIST || stat(prefix, &info) != 0 || !S_ISDIR(info.st_mode)))
            status = error_set_errno(err, STATUS_INVALID, "create the folder %s", prefix);
        *slash = '/';
    }
    free(prefix);
    return status;
}

enum status folder_create_private(const char *path, struct error *err)
{
    bool is_new = !path_exists(path);
    enum status status = folder_create(path, err);
    if (status == STATUS_OK && is_new)
        chmod(path, S_IRWXU); /* fails on a file system without modes */
    return status;
}

enum status folder_make_private(const char *path, struct error *err)
{
    struct stat info;
    enum status status = folder_create(path, err);
    if (status != STATUS_OK)
        return status;
    if (stat(path, &info) != 0 || (info.st_mode & (S_IRWXG | S_IRWXO) && chmod(path, S_IRWXU) != 0))
        return error_set_errno(err, STATUS_INVALID, "close %s to other users", path);
    return info.st_uid == geteuid() ? STATUS_OK
                                    : error_set(err, STATUS_INVALID, "%s belongs to another user", path);
}

enum status path_prepare(const char *path, struct error *err)
{
    char *folder = path_folder(path);
    enum status status = path_exists(folder) ? STATUS_OK : folder_create(folder, err);
    free(folder);
    return status;
}

enum status folder_sync(const char *path, struct error *err)
{
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool is_synced =
        fd >= 0 && (fsync(fd) == 0 || errno == EINVAL /* this file system cannot sync folders */);
    enum status status = is_synced ? STATUS_OK : error_set_errno(err, STATUS_FAILED, "write %s", path);
    if (fd >= 0)
        close(fd);
    return status;
}

enum status folder_lock(const char *path, const char *by_whom, int *fd, struct error *err)
{
    *fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (*fd < 0)
        return error_set_errno(err, STATUS_INVALID, "%s", path);
    if (flock(*fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) /* some file systems have no locks */
        return STATUS_OK;
    close(*fd);
    *fd = -1;
    return error_set(err, STATUS_INVALID, "%s is in use by another %s", path, by_whom);
}

bool folder_holds(const char *folder, const char *name)
{
    char *path = path_join(folder, name);
    bool exists = path_exists(path);
    free(path);
    return exists;
}

void folder_list(const char *folder, const char *glob, struct strings *out)
{
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, NULL, versionsort);
    for (int i = 0; i < count; i++) {
        if (path_is_confined(entries[i]->d_name) && fnmatch(glob, entries[i]->d_name, FNM_EXTMATCH) == 0)
            strings_add(out, string_copy(entries[i]->d_name));
        free(entries[i]);
    }
    free(entries);
}

size_t folder_count(const char *folder, const char *glob)
{
    struct strings names = {0};
    folder_list(folder, glob, &names);
    size_t count = names.count;
    strings_free(&names);
    return count;
}

/* A folder that we may not enter or change cannot be emptied. Returns -1 if it is no folder. */
static int open_to_empty(int parent, const char *name)
{
    int flags = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC, fd = openat(parent, name, flags);
    if (fd < 0 && errno == EACCES && fchmodat(parent, name, S_IRWXU, 0) == 0)
        fd = openat(parent, name, flags);
    return fd;
}

/* Each step is relative to an open folder, so nobody can lead it elsewhere by putting a link in a folder's
 * place. `device` is NULL at the top, and keeps it from entering other file systems. */
static void remove_at(int parent, const char *name, const dev_t *device, int depth)
{
    enum { MAX_DEPTH = PATH_MAX }; /* which no path reaches, and which spares the stack */
    if (unlinkat(parent, name, 0) == 0 || errno == ENOENT)
        return;

    struct stat info;
    int fd = open_to_empty(parent, name);
    DIR *entries =
        fd >= 0 && fstat(fd, &info) == 0 && (!device || info.st_dev == *device) ? fdopendir(fd) : NULL;
    if (entries && ~info.st_mode & S_IRWXU)
        fchmod(fd, S_IRWXU);
    for (const struct dirent *entry; entries && depth < MAX_DEPTH && (entry = readdir(entries));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            remove_at(fd, entry->d_name, &info.st_dev, depth + 1);

    if (entries)
        closedir(entries);
    else if (fd >= 0)
        close(fd);
    unlinkat(parent, name, AT_REMOVEDIR);
}

void path_remove(const char *path)
{
    remove_at(AT_FDCWD, path, NULL, 0);
}

void folder_remove_matching(const char *folder, const char *glob)
{
    struct strings names = {0};
    folder_list(folder, glob, &names);
    for (size_t i = 0; i < names.count; i++) {
        char *path = path_join(folder, names.items[i]);
        path_remove(path);
        free(path);
    }
    strings_free(&names);
}

uint64_t disk_free_bytes(const char *path)
{
    enum { MAX_RESERVED = 256 << 20, RESERVED_PART = 20 };
    struct statvfs disk;
    if (statvfs(path, &disk) != 0) {
        char *folder = path_folder(path);
        uint64_t spare = errno == ENOENT && strcmp(folder, path) != 0 ? disk_free_bytes(folder) : UINT64_MAX;
        free(folder);
        return spare;
    }

    uint64_t available = disk.f_bavail * disk.f_frsize,
             reserved = size_min(MAX_RESERVED, disk.f_blocks * disk.f_frsize / RESERVED_PART);
    return disk.f_blocks == 0 ? UINT64_MAX : available > reserved ? available - reserved : 0;
}
