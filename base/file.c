#include "base/file.h"

#include "base/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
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

char *path_of_program(void)
{
    char *path = realpath("/proc/self/exe", NULL);
    return path ? path : string_copy(program_invocation_name);
}

char *path_in_library(const char *name)
{
    char *program = path_of_program(), *bin = path_folder(program), *prefix = path_folder(bin);
    char *path = string_format("%s/lib/troupe/%s", prefix, name);
    free(prefix);
    free(bin);
    free(program);
    return path;
}
