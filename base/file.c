#include "base/file.h"

#include "base/memory.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static enum status map_open_file(int fd, const char *path, struct mapping *out, struct error *err)
{
    struct stat info;
    if (fstat(fd, &info) != 0)
        return error_set_errno(err, STATUS_INVALID, "%s", path);
    if (!S_ISREG(info.st_mode))
        return error_set(err, STATUS_INVALID, "%s: is %s", path,
                         S_ISDIR(info.st_mode) ? "a folder, not a file" : "not a regular file");
    if (info.st_size == 0)
        return error_set(err, STATUS_INVALID, "%s: the file is empty", path);

    void *bytes = mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED)
        return error_set_errno(err, STATUS_INVALID, "%s", path);
    *out = (struct mapping){bytes, (size_t)info.st_size};
    return STATUS_OK;
}

enum status file_map(const char *path, struct mapping *out, struct error *err)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* opening a FIFO must not wait */
    if (fd < 0)
        return error_set_errno(err, STATUS_INVALID, "%s", path);

    enum status status = map_open_file(fd, path, out, err);
    close(fd);
    return status;
}

void file_unmap(struct mapping *mapping)
{
    pages_unmap((void *)mapping->bytes, mapping->size);
    *mapping = (struct mapping){0};
}

static enum status read_open_file(int fd, const char *path, size_t limit, struct text *out, struct error *err)
{
    for (size_t total = 0; total <= limit;) {
        char chunk[16384];
        ssize_t length = read(fd, chunk, sizeof chunk);
        if (length == 0)
            return STATUS_OK;
        if (length < 0)
            return error_set_errno(err, STATUS_INVALID, "%s", path);
        text_append(out, chunk, (size_t)length);
        total += (size_t)length;
    }
    return error_set(err, STATUS_INVALID, "%s: larger than the limit of %s", path,
                     phrase_bytes(limit).string);
}

enum status file_read(const char *path, size_t limit, struct text *out, struct error *err)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return error_set_errno(err, STATUS_INVALID, "%s", path);

    enum status status = read_open_file(fd, path, limit, out, err);
    close(fd);
    return status;
}

enum status file_write(int fd, const char *path, const void *bytes, size_t size, struct error *err)
{
    for (size_t done = 0; done < size;) {
        ssize_t length = write(fd, (const char *)bytes + done, size - done);
        if (length < 0 && errno != EINTR)
            return error_set_errno(err, STATUS_FAILED, "write %s", path);
        done += length > 0 ? (size_t)length : 0;
    }
    return STATUS_OK;
}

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

enum status file_create(const char *path, const void *bytes, size_t size, bool is_durable, struct error *err)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd < 0)
        return error_set_errno(err, STATUS_FAILED, "create %s", path);

    enum status status = file_write(fd, path, bytes, size, err);
    if (status == STATUS_OK && is_durable && fsync(fd) != 0)
        status = error_set_errno(err, STATUS_FAILED, "write %s", path);
    if (close(fd) != 0 && status == STATUS_OK) /* where NFS reports a full disk */
        status = error_set_errno(err, STATUS_FAILED, "write %s", path);
    if (status != STATUS_OK)
        unlink(path);
    return status;
}

enum status folder_sync(const char *path, struct error *err)
{
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool is_synced = fd >= 0 && (fsync(fd) == 0 || errno == EINVAL /* this file system has no need */);
    enum status status = is_synced ? STATUS_OK : error_set_errno(err, STATUS_FAILED, "write %s", path);
    if (fd >= 0)
        close(fd);
    return status;
}

static void list_below(const char *root, const char *prefix, bool (*skips)(const char *, const char *),
                       size_t limit, struct strings *out)
{
    char *folder = path_join(root, prefix);
    DIR *entries = opendir(folder);
    for (struct dirent *entry; entries && out->count <= limit && (entry = readdir(entries));) {
        char *name = string_format("%s%s", prefix, entry->d_name), *path = path_join(root, name);
        struct stat info;
        bool is_wanted = path_is_confined(entry->d_name) && lstat(path, &info) == 0 &&
                         !(skips && skips(path, entry->d_name));
        if (is_wanted && S_ISDIR(info.st_mode)) {
            char *inner = string_format("%s/", name);
            list_below(root, inner, skips, limit, out);
            free(inner);
        } else if (is_wanted && stat(path, &info) == 0 && S_ISREG(info.st_mode)) {
            strings_add(out, string_copy(name));
        }
        free(path);
        free(name);
    }
    if (entries)
        closedir(entries);
    free(folder);
}

void folder_list(const char *folder, bool (*skips)(const char *path, const char *name), size_t limit,
                 struct strings *out)
{
    list_below(folder, "", skips, limit, out);
}

enum status folder_lock(const char *path, const char *by_whom, int *fd, struct error *err)
{
    *fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (*fd < 0)
        return error_set_errno(err, STATUS_INVALID, "%s", path);
    if (flock(*fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) /* some file systems have no locks */
        return STATUS_OK;
    close(*fd);
    return error_set(err, STATUS_INVALID, "%s is in use by another %s", path, by_whom);
}

enum status path_prepare(const char *path, struct error *err)
{
    char *folder = path_folder(path);
    enum status status = path_exists(folder) ? STATUS_OK : folder_create(folder, err);
    free(folder);
    return status;
}

size_t file_size(const char *path)
{
    struct stat info;
    return stat(path, &info) == 0 ? (size_t)info.st_size : 0;
}

enum status file_replace_private(const char *path, const struct text *contents, struct error *err)
{
    char *draft = string_format("%s.XXXXXX", path);
    int fd = mkostemp(draft, O_CLOEXEC);
    enum status status = fd < 0 ? error_set_errno(err, STATUS_FAILED, "create %s", path)
                                : file_write(fd, path, contents->data, contents->length, err);
    if (status == STATUS_OK && (fsync(fd) != 0 || rename(draft, path) != 0))
        status = error_set_errno(err, STATUS_FAILED, "write %s", path);
    if (fd >= 0)
        close(fd);
    if (fd >= 0 && status != STATUS_OK)
        unlink(draft);
    free(draft);
    return status;
}

bool folder_holds(const char *folder, const char *name)
{
    char *path = path_join(folder, name);
    bool exists = path_exists(path);
    free(path);
    return exists;
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *place)
{
    (void)info, (void)type, (void)place;
    remove(path);
    return 0;
}

void path_remove(const char *path)
{
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

bool path_exists(const char *path)
{
    struct stat info;
    return lstat(path, &info) == 0;
}

bool path_is_confined(const char *path)
{
    for (const char *name = path;; name++) {
        size_t length = strcspn(name, "/");
        if (length <= 2 && strspn(name, ".") == length) /* empty, "." or ".." */
            return false;
        name += length;
        if (!*name)
            return true;
    }
}

char *path_join(const char *folder, const char *path)
{
    if (path[0] == '/')
        return string_copy(path);
    while (path[0] == '.' && path[1] == '/')
        path += 1 + strspn(path + 1, "/");

    size_t length = strlen(folder);
    return string_format("%s%s%s", folder, length > 0 && folder[length - 1] == '/' ? "" : "/", path);
}

char *path_absolute(const char *path)
{
    char *here = getcwd(NULL, 0);
    char *absolute = path_join(here ? here : ".", path);
    free(here);
    return absolute;
}

char *path_folder(const char *path)
{
    const char *slash = strrchr(path, '/');
    if (!slash)
        return string_copy(".");
    return string_format("%.*s", slash == path ? 1 : (int)(slash - path), path);
}

static const char *own_program = "/proc/self/exe";

void path_set_program(const char *path)
{
    own_program = path;
}

char *path_of_program(void)
{
    char *path = realpath(own_program, NULL);
    return path ? path : string_copy(program_invocation_name);
}

char *path_installed(const char *path)
{
    char *program = path_of_program(), *bin = path_folder(program), *prefix = path_folder(bin);
    char *installed = path_join(prefix, path);
    free(prefix);
    free(bin);
    free(program);
    return installed;
}

char *path_in_library(const char *name)
{
    char *library = path_installed("lib/troupe"), *path = path_join(library, name);
    free(library);
    return path;
}
