#include "base/supervisor.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* So that ps does not show a second node agent. */
static void retitle(const char *title)
{
    char line[4096];
    int fd = open("/proc/self/cmdline", O_RDONLY);
    ssize_t length = fd < 0 ? 0 : read(fd, line, sizeof line);
    if (length > (ssize_t)strlen(title))
        strncpy(program_invocation_name, title, (size_t)length - 1);
    prctl(PR_SET_NAME, title);
}

/* A child's id cannot be reused until we reap it, so what waitid accepts is safe to signal. A keeper cannot
 * allocate, as opendir would. Those in `spared_group` are left alone, and those that are killed are reaped.
 */
static size_t signal_children(int number, pid_t spared_group)
{
    siginfo_t info;
    int processes = waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0
                        ? open("/proc", O_RDONLY | O_DIRECTORY | O_CLOEXEC)
                        : -1;
    if (processes < 0)
        return 0;

    size_t count = 0;
    _Alignas(struct dirent64) char entries[8192];
    for (ssize_t length; (length = getdents64(processes, entries, sizeof entries)) > 0;) {
        for (struct dirent64 *entry = (void *)entries; (char *)entry < entries + length;
             entry = (void *)((char *)entry + entry->d_reclen)) {
            pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
            if (pid <= 0 || waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) != 0 ||
                (spared_group && getpgid(pid) == spared_group) || kill(pid, number) != 0)
                continue;
            if (number == SIGKILL)
                waitpid(pid, NULL, 0);
            count++;
        }
    }
    close(processes);
    return count;
}

void process_kill_descendants(void)
{
    while (signal_children(SIGKILL, 0) > 0) /* each round's orphans are the next round's children */
        continue;
}

/* A group's id is not reused while it has members, so it is forgotten as soon as it may have none. */
struct keeper {
    struct ward *ward;
    pid_t parent, group;
};

static void pass_signal(const struct keeper *keeper, int number)
{
    if (keeper->group) {
        kill(-keeper->group, number);
        kill(-keeper->group, SIGCONT);
    }
    if (number != SIGUSR1 && number != SIGUSR2)
        signal_children(number, keeper->group); /* those that have left it, and have no parent to tell them */
}

/* Returns whether any child is left. */
static bool reap_children(struct keeper *keeper)
{
    int wait_status;
    pid_t dead;
    while ((dead = waitpid(-1, &wait_status, WNOHANG)) > 0) {
        if (dead == keeper->ward->pid && !keeper->ward->has_ended) {
            keeper->ward->wait_status = wait_status;
            keeper->ward->has_ended = true;
            kill(keeper->parent, SIGCHLD);
        }
    }
    if (keeper->ward->has_ended && keeper->group && kill(-keeper->group, 0) != 0)
        keeper->group = 0;
    return dead == 0;
}

void supervisor_run(struct ward *ward, pid_t parent, pid_t child, bool is_foreign)
{
    struct keeper keeper = {ward, parent, child};
    keeper.ward->pid = child;
    retitle("troupe-keeper");
    closefrom(0);

    sigset_t all;
    sigfillset(&all);
    for (int caught = 0;
         caught != PROCESS_KILL_ALL && reap_children(&keeper) && (is_foreign || !keeper.ward->has_ended);) {
        siginfo_t from;
        caught = sigwaitinfo(&all, &from);
        if (caught > 0 && caught != PROCESS_KILL_ALL && from.si_pid == parent)
            pass_signal(&keeper, caught);
    }

    if (keeper.group)
        kill(-keeper.group, SIGKILL);
    if (!keeper.ward->has_ended && kill(child, SIGKILL) == 0) /* it may have left its group */
        waitpid(child, &keeper.ward->wait_status, 0);
    keeper.ward->has_ended = true;
    process_kill_descendants();
    _exit(0);
}
