/* The fault points of base/fault.h. A test arms one with a file named WHO.POINT.STEP in the folder
 * TROUPE_FAULTS. STEP may be "any", and WHO is
 *
 *   a pid, or "one"   that process, or the first to get there, renames the file to end in ".fired", and does
 * what it says "all"             each process leaves PID.held, and waits there until the file is gone */
#include "base/fault.h"

#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void fire(const char *path)
{
    char fired[PATH_MAX + 8], action[8] = "";
    snprintf(fired, sizeof fired, "%s.fired", path);
    int fd = rename(path, fired) == 0 ? open(fired, O_RDONLY) : -1;
    if (fd < 0 || read(fd, action, sizeof action - 1) < 0)
        return;

    close(fd);
    while (strcmp(action, "hang") == 0)
        pause();
    raise(strcmp(action, "freeze") == 0 ? SIGSTOP : SIGKILL);
}

static void hold(const char *folder, const char *path)
{
    char mark[PATH_MAX];
    snprintf(mark, sizeof mark, "%s/%d.held", folder, getpid());
    if (access(path, F_OK) != 0)
        return;

    close(open(mark, O_WRONLY | O_CREAT, 0600));
    while (access(path, F_OK) == 0)
        usleep(2000);
    unlink(mark);
}

void fault_point(const char *name, int64_t step)
{
    static _Atomic int64_t latest;
    const char *folder = getenv("TROUPE_FAULTS");
    if (step > 0)
        latest = step;

    char pid[16], number[24], path[PATH_MAX];
    snprintf(pid, sizeof pid, "%d", getpid());
    snprintf(number, sizeof number, "%lld", (long long)latest);
    for (int i = 0; folder && i < 6; i++) {
        snprintf(path, sizeof path, "%s/%s.%s.%s", folder,
                 i < 2   ? "all"
                 : i < 4 ? pid
                         : "one",
                 name, i % 2 ? "any" : number);
        if (i < 2)
            hold(folder, path);
        else
            fire(path);
    }
}
