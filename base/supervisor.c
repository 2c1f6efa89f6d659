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
static void set_process_title(const char *title)
{
    char line[4096];
    int fd = open("/proc/self/cmdline", O_RDONLY);
    ssize_t length = fd < 0 ? 0 : read(fd, line, sizeof line);
    if (length > (ssize_t)strlen(title))
        strncpy(program_invocation_name, title, (size_t)length - 1);
    prctl(PR_SET_NAME, title);
}

/* A child's id cannot be reused until we reap it, so what waitid accepts is safe to signal. This avoids
 * opendir, because a supervisor must not allocate. Children in `skipped_group` are left alone, and children
 * that are killed are reaped. */
static size_t signal_children(int number, pid_t skipped_group)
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
                (skipped_group && getpgid(pid) == skipped_group) || kill(pid, number) != 0)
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

/* A process group's id can be reused once it has no members, so `group` is cleared as soon as it may have
 * none. */
struct supervisor {
    struct supervised *supervised;
    pid_t parent, group;
};

static void forward_signal(const struct supervisor *supervisor, int number)
{
    if (supervisor->group) {
        kill(-supervisor->group, number);
        kill(-supervisor->group, SIGCONT);
    }
    if (number != SIGUSR1 && number != SIGUSR2)
        signal_children(number, supervisor->group); /* orphans that left the group */
}

/* Returns whether any child is left. */
static bool reap_children(struct supervisor *supervisor)
{
    int wait_status;
    pid_t dead;
    while ((dead = waitpid(-1, &wait_status, WNOHANG)) > 0) {
        if (dead == supervisor->supervised->pid && !supervisor->supervised->has_ended) {
            supervisor->supervised->wait_status = wait_status;
            supervisor->supervised->has_ended = true;
            kill(supervisor->parent, SIGCHLD);
        }
    }
    if (supervisor->supervised->has_ended && supervisor->group && kill(-supervisor->group, 0) != 0)
        supervisor->group = 0;
    return dead == 0;
}

void supervisor_run(struct supervised *supervised, pid_t parent, pid_t child, bool is_external)
{
    struct supervisor supervisor = {supervised, parent, child};
    supervisor.supervised->pid = child;
    set_process_title("troupe-supervisor");
    closefrom(0);

    sigset_t all;
    sigfillset(&all);
    for (int caught = 0; caught != PROCESS_KILL_ALL && reap_children(&supervisor) &&
                         (is_external || !supervisor.supervised->has_ended);) {
        siginfo_t from;
        caught = sigwaitinfo(&all, &from);
        if (caught > 0 && caught != PROCESS_KILL_ALL && from.si_pid == parent)
            forward_signal(&supervisor, caught);
    }

    if (supervisor.group)
        kill(-supervisor.group, SIGKILL);
    if (!supervisor.supervised->has_ended && kill(child, SIGKILL) == 0) /* it may have left its group */
        waitpid(child, &supervisor.supervised->wait_status, 0);
    supervisor.supervised->has_ended = true;
    process_kill_descendants();
    _exit(0);
}
