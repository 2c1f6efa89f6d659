#include "rpc/files/blobs.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { HOUR = 3600, DAY = 24 * HOUR };

/* Held while a blob is used or removed, so that a sweep on another thread spares one that has just been used.
 */
static pthread_mutex_t use_lock = PTHREAD_MUTEX_INITIALIZER;

struct hasher *hasher_create(void)
{
    EVP_MD_CTX *context = memory_require(EVP_MD_CTX_new());
    return memory_require(EVP_DigestInit_ex(context, EVP_sha256(), NULL) ? context : NULL);
}

void hasher_add(struct hasher *hasher, const void *bytes, size_t size)
{
    EVP_DigestUpdate((EVP_MD_CTX *)hasher, bytes, size);
}

struct digest hasher_finish(struct hasher *hasher)
{
    struct digest digest = {""};
    unsigned char bytes[sizeof digest.hex / 2] = {0};
    EVP_DigestFinal_ex((EVP_MD_CTX *)hasher, bytes, NULL);
    for (size_t i = 0; i < 2 * sizeof bytes; i++)
        digest.hex[i] = "0123456789abcdef"[bytes[i / 2] >> (i % 2 ? 0 : 4) & 0xF];
    return digest;
}

void hasher_destroy(struct hasher *hasher)
{
    EVP_MD_CTX_free((EVP_MD_CTX *)hasher);
}

struct digest digest_of(const char *text)
{
    struct hasher *hasher = hasher_create();
    hasher_add(hasher, text, strlen(text));
    struct digest digest = hasher_finish(hasher);
    hasher_destroy(hasher);
    return digest;
}

static bool hash_open_file(int fd, uint64_t size, struct digest *out, uint64_t *bytes)
{
    struct hasher *hasher = hasher_create();
    unsigned char buffer[64 << 10];
    ssize_t length = 1;
    for (*bytes = 0; *bytes < size && (length = read(fd, buffer, size_min(size - *bytes, sizeof buffer))) > 0;
         *bytes += (uint64_t)length)
        hasher_add(hasher, buffer, (size_t)length);

    *out = hasher_finish(hasher);
    hasher_destroy(hasher);
    return length >= 0;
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
    pthread_mutex_lock(&use_lock);
    bool exists = utimensat(AT_FDCWD, path, NULL, 0) == 0;
    pthread_mutex_unlock(&use_lock);
    free(path);
    return exists;
}

enum status blob_open(const char *folder, const char *name, int *fd, struct error *err)
{
    char *path = path_join(folder, name);
    *fd = open(path, O_RDONLY | O_CLOEXEC);
    enum status status = *fd >= 0 ? STATUS_OK : error_set_errno(err, STATUS_FAILED, "read %s", path);
    free(path);
    return status;
}

enum status blob_store(const char *folder, const char *name, const char *staged, struct error *err)
{
    if (!staged || !blob_is_name(name))
        return error_set(err, STATUS_INVALID, "an upload is a file that is named by its SHA-256");

    char *path = path_join(folder, name);
    pthread_mutex_lock(&use_lock);
    bool is_stored = chmod(staged, S_IRUSR | S_IWUSR) == 0 && utimensat(AT_FDCWD, staged, NULL, 0) == 0 &&
                     rename(staged, path) == 0;
    enum status status = is_stored ? STATUS_OK : error_set_errno(err, STATUS_FAILED, "write %s", path);
    pthread_mutex_unlock(&use_lock);
    free(path);
    return status;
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

static void remove_if_still_idle(const char *path)
{
    struct stat info;
    pthread_mutex_lock(&use_lock);
    if (stat(path, &info) == 0 && time(NULL) - info.st_mtime > HOUR)
        unlink(path);
    pthread_mutex_unlock(&use_lock);
}

void blobs_sweep(const char *folder)
{
    struct strings names = {0};
    folder_list(folder, "*", &names);
    struct idle_blob *blobs = memory_new(names.count, sizeof *blobs);
    for (size_t i = 0; i < names.count; i++) {
        struct stat info;
        blobs[i].path = path_join(folder, names.items[i]);
        if (stat(blobs[i].path, &info) == 0 && S_ISREG(info.st_mode) && info.st_nlink == 1)
            blobs[i] = (struct idle_blob){blobs[i].path, time(NULL) - info.st_mtime, (uint64_t)info.st_size};
    }

    qsort(blobs, names.count, sizeof *blobs, youngest_first);
    uint64_t kept = 0;
    for (struct idle_blob *blob = blobs; blob < blobs + names.count; blob++) {
        kept += blob->age > HOUR ? blob->bytes : 0;
        if (blob->age > HOUR && (blob->age > (time_t)BLOBS_KEPT_DAYS * DAY || kept > BLOBS_MAX_IDLE_BYTES))
            remove_if_still_idle(blob->path);
        free(blob->path);
    }
    free(blobs);
    strings_free(&names);
}
