#include "base/process.h"

#include "base/memory.h"
#include "base/signals.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static bool overridden(const char *variable, const char *const *overrides)
{
    size_t length = strcspn(variable, "=");
    for (; *overrides; overrides++)
        if (strcspn(*overrides, "=") == length && strncmp(variable, *overrides, length) == 0)
            return true;
    return false;
}

const char **process_environment(const char *const *overrides)
{
    const char **merged = NULL;
    size_t count = 0;
    for (char **variable = environ; *variable; variable++)
        if (!overridden(*variable, overrides))
            *APPEND(merged, count) = *variable;
    for (; *overrides; overrides++)
        if (strchr(*overrides, '=') && !overridden(*overrides, overrides + 1))
            *APPEND(merged, count) = *overrides;
    *APPEND(merged, count) = NULL;
    return merged;
}

/* Runs after a fork, so it makes only async-signal-safe calls. Returns only on failure. We cannot use
 * posix_spawn, which cannot set the parent-death signal. */
static void exec_program(const struct launch *launch, const char **environment, pid_t parent)
{
    if (launch->account && account_become(launch->account) != 0) /* which clears the parent-death signal */
        return;
    if (launch->account)
        umask(S_IRWXG | S_IRWXO);

    bool has_session = launch->is_external && launch->supervised;
    if ((has_session ? setsid() : setpgid(0, 0)) < 0 || prctl(PR_SET_PDEATHSIG, launch->orphan_signal) != 0 ||
        getppid() != parent)
        return;

    int input = launch->shares_input ? STDIN_FILENO : open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (dup2(input, STDIN_FILENO) < 0 || dup2(launch->output, STDOUT_FILENO) < 0 ||
        dup2(launch->errors, STDERR_FILENO) < 0 || (launch->folder && chdir(launch->folder) != 0))
        return;

    if (launch->extra &&
        (dup2(launch->extra, PROCESS_EXTRA_FD) < 0 || fcntl(PROCESS_EXTRA_FD, F_SETFD, 0) < 0))
        return;

    /* The child is outside the terminal's foreground group, but may still write to the terminal. */
    signal(SIGTTOU, has_session ? SIG_DFL : SIG_IGN);
    sigset_t none;
    sigemptyset(&none);
    if (launch->is_external)
        sigprocmask(SIG_SETMASK, &none, NULL);
    environ = (char **)environment;
    execvp(launch->arguments[0], (char *const *)launch->arguments);
}

static _Noreturn void report_errno(int report)
{
    _exit(write(report, &errno, sizeof errno) < 0 ? 126 : 127);
}

static _Noreturn void exec_supervised(const struct launch *launch, const char **environment, pid_t parent,
                                      int report)
{
    pid_t self = getpid(), child = -1;
    if (setpgid(0, 0) == 0 && prctl(PR_SET_CHILD_SUBREAPER, 1) == 0 &&
        prctl(PR_SET_PDEATHSIG, PROCESS_KILL_ALL) == 0 && getppid() == parent)
        child = (pid_t)syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0); /* a fork that runs no atfork handler */
    if (child == 0)
        exec_program(launch, environment, self);
    if (child <= 0)
        report_errno(report);

    supervisor_run(launch->supervised, parent, child, launch->is_external);
}

enum status process_launch(const struct launch *launch, pid_t *out, struct error *err)
{
    int report[2]; /* carries errno if exec fails, and closes if it succeeds */
    if (pipe2(report, O_CLOEXEC) != 0)
        return error_set_errno(err, STATUS_FAILED, "start %s", launch->arguments[0]);

    const char **environment = process_environment(launch->environment);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    pid_t parent = getpid(), child = fork();
    if (child == 0) {
        if (launch->supervised)
            exec_supervised(launch, environment, parent, report[1]);
        exec_program(launch, environment, parent);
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

enum status process_capture(const char *const *arguments, const char *folder, struct text *output,
                            struct error *err)
{
    int files[2] = {memfd_create("stdout", MFD_CLOEXEC), memfd_create("stderr", MFD_CLOEXEC)};
    struct launch launch = {
        arguments,          (const char *const[]){NULL}, folder, files[0], files[1], .orphan_signal = SIGKILL,
        .is_external = true};
    pid_t child;
    int wait_status = 0;
    enum status status = process_launch(&launch, &child, err);
    while (status == STATUS_OK && waitpid(child, &wait_status, 0) < 0 && errno == EINTR)
        continue;

    int wanted = files[wait_status != 0];
    size_t size = status == STATUS_OK ? (size_t)lseek(wanted, 0, SEEK_END) : 0;
    char *bytes = text_extend(output, size);
    if (status == STATUS_OK && pread(wanted, bytes, size, 0) != (ssize_t)size)
        status = error_set_errno(err, STATUS_FAILED, "read the output of %s", arguments[0]);
    else if (status == STATUS_OK && wait_status != 0)
        status = error_set(err, STATUS_FAILED, "%s %s: %.*s", arguments[0],
                           format_wait_status(wait_status).string, (int)strcspn(bytes, "\n"), bytes);
    close(files[0]);
    close(files[1]);
    return status;
}

struct short_string format_wait_status(int wait_status)
{
    struct short_string short_string;
    if (WIFSIGNALED(wait_status)) {
        snprintf(short_string.string, sizeof short_string.string, "was killed by signal %d (SIG%s)",
                 WTERMSIG(wait_status), signal_name(WTERMSIG(wait_status)));
    } else {
        snprintf(short_string.string, sizeof short_string.string, "exited with status %d",
                 WEXITSTATUS(wait_status));
    }
    return short_string;
}
