#include "rpc/files/blobs.h"

#include "base/file.h"
#include "base/memory.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { HOUR = 3600, DAY = 24 * HOUR };

static bool hash_open_file(int fd, uint64_t size, struct digest *out, uint64_t *bytes)
{
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    bool good = context && EVP_DigestInit_ex(context, EVP_sha256(), NULL);
    unsigned char buffer[64 << 10];
    *bytes = 0;
    for (ssize_t length = 1; good && length > 0; *bytes += (uint64_t)length) {
        length = read(fd, buffer, size - *bytes < sizeof buffer ? size - *bytes : sizeof buffer);
        good = length >= 0 && EVP_DigestUpdate(context, buffer, (size_t)length);
    }

    good = good && EVP_DigestFinal_ex(context, buffer, NULL);
    for (size_t i = 0; good && i < sizeof out->hex / 2; i++)
        snprintf(out->hex + 2 * i, 3, "%02x", buffer[i]);
    EVP_MD_CTX_free(context);
    return good;
}

enum status blob_hash(const char *path, struct digest *out, uint64_t *bytes, struct error *err)
{
    struct stat info;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    enum status status =
        fd >= 0 && fstat(fd, &info) == 0 ? STATUS_OK : error_set_errno(err, STATUS_INVALID, "%s", path);
    if (status == STATUS_OK && !S_ISREG(info.st_mode))
        status = error_set(err, STATUS_INVALID, "%s: is not a regular file", path);
    if (status == STATUS_OK && !hash_open_file(fd, (uint64_t)info.st_size, out, bytes))
        status = error_set_errno(err, STATUS_INVALID, "read %s", path);
    if (fd >= 0)
        close(fd);
    return status;
}

bool blob_is_name(const char *name)
{
    size_t length = sizeof(struct digest) - 1;
    return strspn(name, "0123456789abcdef") == length && name[length] == '\0';
}

bool blob_touch(const char *folder, const char *name)
{
    char *path = path_join(folder, name);
    bool exists = utimensat(AT_FDCWD, path, NULL, 0) == 0;
    free(path);
    return exists;
}

struct idle_blob {
    char *path;
    time_t age;
    uint64_t bytes;
};

static int youngest_first(const void *a, const void *b)
{
    time_t left = ((const struct idle_blob *)a)->age, right = ((const struct idle_blob *)b)->age;
    return (left > right) - (left < right);
}

void blobs_sweep(const char *folder)
{
    struct strings names = {0};
    folder_list(folder, NULL, SIZE_MAX, &names);
    struct idle_blob *blobs = memory_new(names.count, sizeof *blobs);
    for (size_t i = 0; i < names.count; i++) {
        struct stat info;
        blobs[i].path = path_join(folder, names.items[i]);
        if (stat(blobs[i].path, &info) == 0)
            blobs[i] = (struct idle_blob){blobs[i].path, time(NULL) - info.st_mtime, (uint64_t)info.st_size};
    }

    qsort(blobs, names.count, sizeof *blobs, youngest_first);
    uint64_t kept = 0;
    for (struct idle_blob *blob = blobs; blob < blobs + names.count; blob++) {
        kept += blob->age > HOUR ? blob->bytes : 0;
        if (blob->age > HOUR && (blob->age > (time_t)BLOBS_KEPT_DAYS * DAY || kept > BLOBS_MOST_IDLE_BYTES))
            unlink(blob->path);
        free(blob->path);
    }
    free(blobs);
    strings_free(&names);
}
