/* The command with fault points is linked so that its calls come here. They find the files under the folder
 * TROUPE_SLOW_DISK on a disk that a test controls:
 *
 *   - each write is the fault point "write", or "large-write" from 64 KiB on;
 *   - writes go at TROUPE_SLOW_DISK_RATE bytes a second, if that is set;
 *   - a sync takes no time, so that the real disk adds nothing. */
#include "base/fault.h"

#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { LARGE_BYTES = 64 << 10 };

__typeof__(write) __real_write, __wrap_write;
__typeof__(fsync) __real_fsync, __wrap_fsync;
__typeof__(sync_file_range) __real_sync_file_range, __wrap_sync_file_range;

static bool is_slow(int fd)
{
    const char *folder = getenv("TROUPE_SLOW_DISK");
    if (!folder)
        return false;

    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && strncmp(path, folder, strlen(folder)) == 0;
}

ssize_t __wrap_write(int fd, const void *bytes, size_t count)
{
    if (is_slow(fd)) {
        FAULT_POINT(count >= LARGE_BYTES ? "large-write" : "write");
        const char *rate = getenv("TROUPE_SLOW_DISK_RATE");
        double seconds = rate ? (double)count / strtod(rate, NULL) : 0;
        struct timespec left = {(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)};
        while (nanosleep(&left, &left) != 0)
            continue;
    }
    return __real_write(fd, bytes, count);
}

int __wrap_fsync(int fd)
{
    return is_slow(fd) ? 0 : __real_fsync(fd);
}

int __wrap_sync_file_range(int fd, off64_t offset, off64_t count, unsigned flags)
{
    return is_slow(fd) ? 0 : __real_sync_file_range(fd, offset, count, flags);
}
