#include "base/file.h"

#include "base/memory.h"
#include "base/numbers.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <fts.h>
#include <linux/fs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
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

bool mapping_begins_with(struct mapping mapping, const char *bytes, size_t size)
{
    return mapping.size >= size && memcmp(mapping.bytes, bytes, size) == 0;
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

size_t file_read_at(const char *path, uint64_t offset, void *buffer, size_t capacity)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd >= 0 ? pread(fd, buffer, capacity, (off_t)offset) : 0;
    if (fd >= 0)
        close(fd);
    return length > 0 ? (size_t)length : 0;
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

enum status folder_create_private(const char *path, struct error *err)
{
    bool is_new = !path_exists(path);
    enum status status = folder_create(path, err);
    if (status == STATUS_OK && is_new)
        chmod(path, S_IRWXU); /* which a file system without modes refuses */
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

static enum status open_to_write(const char *path, int flags, int *fd, struct error *err)
{
    *fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666);
    if (*fd < 0 && errno == ENOENT && path_prepare(path, err) == STATUS_OK)
        *fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666);
    return *fd >= 0 ? STATUS_OK : error_set_errno(err, STATUS_FAILED, "write %s", path);
}

enum status file_append(const char *path, const void *bytes, size_t count, size_t *size, struct error *err)
{
    int fd;
    enum status status = open_to_write(path, O_APPEND, &fd, err);
    if (status != STATUS_OK)
        return status;

    off_t before = lseek(fd, 0, SEEK_END);
    status = file_write(fd, path, bytes, count, err);
    if (status != STATUS_OK && ftruncate(fd, before) != 0)
        error_prefix(err, "a write was left half done");
    *size = (size_t)before + (status == STATUS_OK ? count : 0);
    close(fd);
    return status;
}

/* Where the file system can, the two share their blocks. */
enum status file_copy(int from, int to, const char *path, struct error *err)
{
    enum { MOST_AT_ONCE = 1 << 30 };
    if (ioctl(to, FICLONE, from) == 0)
        return STATUS_OK;
    for (off_t offset = 0;;) {
        ssize_t length = sendfile(to, from, &offset, MOST_AT_ONCE);
        if (length <= 0)
            return length == 0 ? STATUS_OK : error_set_errno(err, STATUS_FAILED, "write %s", path);
    }
}

enum status file_link(const char *source, const char *path, struct error *err)
{
    enum status status = path_prepare(path, err);
    unlink(path);
    if (status != STATUS_OK || link(source, path) == 0)
        return status;

    struct stat info;
    int from = open(source, O_RDONLY | O_CLOEXEC | O_NOFOLLOW);
    int to = from >= 0 && fstat(from, &info) == 0
                 ? open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, info.st_mode)
                 : -1;
    status = to >= 0 ? file_copy(from, to, path, err)
                     : error_set_errno(err, STATUS_FAILED, "copy %s to %s", source, path);
    if (status == STATUS_OK && fsync(to) != 0)
        status = error_set_errno(err, STATUS_FAILED, "write %s", path);
    if (from >= 0)
        close(from);
    if (to >= 0)
        close(to);
    return status;
}

bool files_are_equal(const char *a, const char *b)
{
    struct error ignored;
    struct mapping left = {0}, right = {0};
    size_t size = file_size(a);
    bool are_equal = size == file_size(b) &&
                     (size == 0 || (file_map(a, &left, &ignored) == STATUS_OK &&
                                    file_map(b, &right, &ignored) == STATUS_OK && left.size == right.size &&
                                    memcmp(left.bytes, right.bytes, left.size) == 0));
    file_unmap(&left);
    file_unmap(&right);
    return are_equal;
}

uint64_t disk_spare_bytes(const char *path)
{
    enum { MOST_RESERVED = 256 << 20, RESERVED_PART = 20 };
    struct statvfs disk;
    if (statvfs(path, &disk) != 0) {
        char *folder = path_folder(path);
        uint64_t spare = errno == ENOENT && strcmp(folder, path) != 0 ? disk_spare_bytes(folder) : UINT64_MAX;
        free(folder);
        return spare;
    }

    uint64_t available = disk.f_bavail * disk.f_frsize,
             reserved = size_min(MOST_RESERVED, disk.f_blocks * disk.f_frsize / RESERVED_PART);
    return disk.f_blocks == 0 ? UINT64_MAX : available > reserved ? available - reserved : 0;
}

void path_remove(const char *path)
{
    FTS *walk = fts_open((char *[]){(char *)path, NULL}, FTS_PHYSICAL | FTS_NOCHDIR | FTS_XDEV, NULL);
    for (FTSENT *entry; walk && (entry = fts_read(walk));) {
        if (entry->fts_info != FTS_D)
            remove(entry->fts_path);
        else if (~entry->fts_statp->st_mode & S_IRWXU) /* or it could not be emptied */
            chmod(entry->fts_path, S_IRWXU);
    }
    if (walk)
        fts_close(walk);
}

const char *path_temporary(void)
{
    const char *chosen = getenv("TMPDIR");
    return chosen && *chosen ? chosen : access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
}

bool path_exists(const char *path)
{
    struct stat info;
    return lstat(path, &info) == 0;
}

bool path_is_folder(const char *path)
{
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

bool paths_are_one(const char *a, const char *b)
{
    struct stat left, right;
    return stat(a, &left) == 0 && stat(b, &right) == 0 && left.st_dev == right.st_dev &&
           left.st_ino == right.st_ino;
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
