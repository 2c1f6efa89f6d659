/* The fault points of base/fault.h. A test arms one with a file named WHO.POINT.STEP in the folder
 * TROUPE_FAULTS. STEP may be "any", and WHO is
 *
 *   a pid, or "one"   that process, or the first to get there, renames the file to end in ".fired", and does
 *                     what it says: "kill", "freeze", "hang", "miss" or "pass"
 *   "all"             each process leaves PID.held, and waits there until the file is gone
 *
 * On the CPU, the point "tally-N" follows the vote of that number, and "together" follows a hook's
 * collective. There "miss" has the worker see it fail, though it has succeeded for the others. */
#include "base/fault.h"
#include "worker/collective/collective.h"

#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static _Thread_local bool misses_result;

static void fire(const char *path)
{
    char fired[PATH_MAX + 8], action[8] = "";
    snprintf(fired, sizeof fired, "%s.fired", path);
    int fd = rename(path, fired) == 0 ? open(fired, O_RDONLY) : -1;
    if (fd < 0 || read(fd, action, sizeof action - 1) < 0)
        return;

    close(fd);
    misses_result = strcmp(action, "miss") == 0;
    if (misses_result || strcmp(action, "pass") == 0)
        return;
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

/* The linker sends the engine's calls here. */
__typeof__(collective_run) __real_collective_run, __wrap_collective_run;

enum status __wrap_collective_run(struct collective *group, const struct operation *operation,
                                  struct error *err)
{
    enum status status = __real_collective_run(group, operation, err);
    const char *purpose = operation->purpose ? operation->purpose : "";
    char name[32] = "together";
    if (status != STATUS_OK ||
        (strstr(purpose, "the vote") != purpose && strstr(purpose, "troupe_") != purpose))
        return status;
    if (strstr(purpose, "the vote") == purpose)
        snprintf(name, sizeof name, "tally-%llu", (unsigned long long)operation->sequence_number);

    misses_result = false;
    fault_point(name, 0);
    if (!misses_result)
        return STATUS_OK;
    memset(operation->buffer, 0xff, operation->count * operation->type);
    return error_set(err, STATUS_BROKEN, "the result did not arrive");
}
