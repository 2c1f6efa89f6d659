#include "worker/collective/shm/segment.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static enum status map(int fd, size_t size, struct segment *out, struct error *err)
{
    void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED)
        return error_set_errno(err, STATUS_NO_MEMORY, "map %zu bytes of shared memory", size);

    madvise(bytes, size, MADV_HUGEPAGE);
    madvise(bytes, size, MADV_DONTFORK); /* a process that a plugin forks must not share it */
    *out = (struct segment){bytes, size, -1};
    return STATUS_OK;
}

enum status segment_create(size_t size, struct segment *out, struct segment_name *name, struct error *err)
{
    size += size == 0;
    int fd = memfd_create("troupe", MFD_CLOEXEC);
    if (fd < 0)
        return error_set_errno(err, STATUS_FAILED, "create shared memory");

    struct stat info;
    enum status status =
        ftruncate(fd, (off_t)size) == 0 && fstat(fd, &info) == 0
            ? map(fd, size, out, err)
            : error_set_errno(err, STATUS_NO_MEMORY, "create %zu bytes of shared memory", size);
    if (status != STATUS_OK) {
        close(fd);
        return status;
    }

    out->fd = fd;
    *name = (struct segment_name){getpid(), fd, info.st_ino, size};
    return STATUS_OK;
}

enum status segment_open(const struct segment_name *name, struct segment *out, struct error *err)
{
    char path[48];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", name->pid, name->fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0) /* a dying process denies access before it vanishes: either is a lost peer */
        return error_set_errno(
            err, errno == ENOENT || errno == EACCES || errno == ESRCH ? STATUS_BROKEN : STATUS_FAILED,
            "open a peer's memory at %s", path);

    struct stat info;
    enum status status = fstat(fd, &info) == 0 && info.st_ino == name->inode
                             ? map(fd, name->size, out, err)
                             : error_set(err, STATUS_BROKEN, "the peer's memory at %s is gone", path);
    close(fd);
    return status;
}

void segment_discard(const struct segment *segment)
{
    madvise(segment->bytes, segment->size, MADV_REMOVE);
}

void segment_close(struct segment *segment)
{
    if (!segment->bytes)
        return;

    munmap(segment->bytes, segment->size);
    if (segment->fd >= 0)
        close(segment->fd);
    *segment = (struct segment){0};
}
