#include "base/process.h"

#include "base/memory.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static bool overridden(const char *variable, const char *const *overrides)
{
    size_t length = strcspn(variable, "=") + 1;
    for (; *overrides; overrides++)
        if (strncmp(variable, *overrides, length) == 0)
            return true;
    return false;
}

static const char **merge_environment(const char *const *overrides)
{
    const char **merged = NULL;
    size_t count = 0;
    for (char **variable = environ; *variable; variable++)
        if (!overridden(*variable, overrides))
            *APPEND(merged, count) = *variable;
    for (; *overrides; overrides++)
        if (!overridden(*overrides, overrides + 1))
            *APPEND(merged, count) = *overrides;
    *APPEND(merged, count) = NULL;
    return merged;
}

/* This and the keeper run after a fork, so they make only async-signal-safe calls. Returns only on failure.
 * posix_spawn cannot set the parent-death signal. */
static void become(const struct launch *launch, const char **environment, pid_t parent)
{
    if (setpgid(0, 0) != 0 || prctl(PR_SET_PDEATHSIG, launch->orphan_signal) != 0 || getppid() != parent)
        return;

    int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (dup2(nothing, STDIN_FILENO) < 0 || dup2(launch->output, STDOUT_FILENO) < 0 ||
        dup2(launch->errors, STDERR_FILENO) < 0 || (launch->folder && chdir(launch->folder) != 0))
        return;

    if (launch->extra &&
        (dup2(launch->extra, PROCESS_EXTRA_FD) < 0 || fcntl(PROCESS_EXTRA_FD, F_SETFD, 0) < 0))
        return;

    signal(SIGTTOU, SIG_IGN); /* it is outside the terminal's foreground group, yet may write there */
    sigset_t none;
    sigemptyset(&none);
    if (launch->is_foreign)
        sigprocmask(SIG_SETMASK, &none, NULL);
    environ = (char **)environment;
    execvp(launch->arguments[0], (char *const *)launch->arguments);
}

static _Noreturn void report_errno(int report)
{
    _exit(write(report, &errno, sizeof errno) < 0 ? 126 : 127);
}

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

static _Noreturn void keep(const struct launch *launch, const char **environment, pid_t parent, int report)
{
    pid_t keeper = getpid(), child = -1;
    if (setpgid(0, 0) == 0 && prctl(PR_SET_CHILD_SUBREAPER, 1) == 0 && prctl(PR_SET_PDEATHSIG, SIGHUP) == 0 &&
        getppid() == parent)
        child = _Fork();
    if (child == 0)
        become(launch, environment, keeper);
    if (child <= 0)
        report_errno(report);

    launch->ward->pid = child;
    retitle("troupe-keeper");
    close_range(0, ~0U, 0);

    sigset_t all;
    sigfillset(&all);
    for (siginfo_t dead = {0}; dead.si_pid != child;) {
        int caught = sigwaitinfo(&all, NULL), passed = caught == SIGHUP    ? SIGKILL
                                                       : caught == SIGTERM ? SIGTERM
                                                                           : 0;
        if (passed && (kill(-child, passed) != 0 || passed == SIGKILL))
            kill(child, passed); /* it may have left its group */
        while (waitid(P_ALL, 0, &dead, WEXITED | WNOHANG | WNOWAIT) == 0 && dead.si_pid != 0 &&
               dead.si_pid != child)
            waitpid(dead.si_pid, NULL, 0);
    }

    kill(-child, SIGKILL); /* before the wait, while the id cannot belong to anyone else */
    waitpid(child, &launch->ward->wait_status, 0);
    launch->ward->has_ended = true;
    process_kill_descendants();
    _exit(0);
}

enum status process_launch(const struct launch *launch, pid_t *out, struct error *err)
{
    int report[2]; /* carries errno if exec fails, and closes if it succeeds */
    if (pipe2(report, O_CLOEXEC) != 0)
        return error_set_errno(err, STATUS_FAILED, "start %s", launch->arguments[0]);

    const char **environment = merge_environment(launch->environment);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    pid_t parent = getpid(), child = fork();
    if (child == 0) {
        if (launch->ward)
            keep(launch, environment, parent, report[1]);
        become(launch, environment, parent);
        report_errno(report[1]);
    }
    int cause = child < 0 ? errno : 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    free(environment);

    close(report[1]);
    if (child > 0 && read(report[0], &cause, sizeof cause) > 0)
        waitpid(child, NULL, 0);
    close(report[0]);

    if (cause != 0)
        return error_set(err, STATUS_FAILED, "start %s: %s", launch->arguments[0], strerror(cause));
    *out = child;
    return STATUS_OK;
}

/* A child's id cannot be reused until we reap it, so what waitid accepts is safe to kill. A keeper cannot
 * allocate, as opendir would. */
static size_t kill_children(void)
{
    siginfo_t info;
    int processes = waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0
                        ? open("/proc", O_RDONLY | O_DIRECTORY | O_CLOEXEC)
                        : -1;
    if (processes < 0)
        return 0;

    size_t killed = 0;
    _Alignas(struct dirent64) char entries[8192];
    for (ssize_t length; (length = getdents64(processes, entries, sizeof entries)) > 0;) {
        for (struct dirent64 *entry = (void *)entries; (char *)entry < entries + length;
             entry = (void *)((char *)entry + entry->d_reclen)) {
            pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
            if (pid > 0 && waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0 &&
                kill(pid, SIGKILL) == 0) {
                waitpid(pid, NULL, 0);
                killed++;
            }
        }
    }
    close(processes);
    return killed;
}

void process_kill_descendants(void)
{
    while (kill_children() > 0) /* each round's orphans are the next round's children */
        continue;
}

struct phrase phrase_wait_status(int wait_status)
{
    struct phrase phrase;
    if (WIFSIGNALED(wait_status)) {
        const char *name = sigabbrev_np(WTERMSIG(wait_status));
        snprintf(phrase.string, sizeof phrase.string, "was killed by signal %d (SIG%s)",
                 WTERMSIG(wait_status), name ? name : "RT");
    } else {
        snprintf(phrase.string, sizeof phrase.string, "exited with status %d", WEXITSTATUS(wait_status));
    }
    return phrase;
}
