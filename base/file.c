#include "base/file.h"

#include "base/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

enum status file_map_open(int fd, const char *path, struct mapping *out, struct error *err)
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

    enum status status = file_map_open(fd, path, out, err);
    close(fd);
    return status;
}

enum status file_create_unnamed(const char *folder, int *fd, struct error *err)
{
    char *path = path_join(folder, "troupe-XXXXXX");
    *fd = mkostemp(path, O_CLOEXEC);
    enum status status =
        *fd >= 0 ? STATUS_OK : error_set_errno(err, STATUS_FAILED, "create a file in %s", folder);
    if (*fd >= 0)
        unlink(path);
    free(path);
    return status;
}

void file_forget_pages(struct mapping mapping)
{
    madvise((void *)mapping.bytes, mapping.size, MADV_DONTNEED);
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
                     format_bytes(limit).string);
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

/* A reflink where the file system has them, so that the two files share their blocks. */
enum status file_copy(int from, int to, const char *path, struct error *err)
{
    enum { MAX_AT_ONCE = 1 << 30 };
    if (ioctl(to, FICLONE, from) == 0)
        return STATUS_OK;
    for (off_t offset = 0;;) {
        ssize_t length = sendfile(to, from, &offset, MAX_AT_ONCE);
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
