#include "base/signals.h"

#include "base/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

struct caught {
    int number;
    pid_t sender;
};

static int pipe_ends[2];
static pid_t catching_pid, deciding_parent;
static struct sigaction earlier_sigterm;

static void handle_signal(int number, siginfo_t *info, void *context)
{
    (void)context;
    int saved = errno;
    if (getpid() != catching_pid) { /* a plugin has forked, and the child should die as any would */
        signal(number, SIG_DFL);
        raise(number);
    } else if (write(pipe_ends[1], &(struct caught){number, info->si_pid}, sizeof(struct caught)) < 0) {
        errno = saved; /* the pipe is full, so thousands of signals are waiting */
    }
}

enum status signals_catch(enum signal_set set, int *out, struct error *err)
{
    if (catching_pid != getpid() && pipe2(pipe_ends, O_CLOEXEC | O_NONBLOCK) != 0)
        return error_set_errno(err, STATUS_FAILED, "catch signals");
    catching_pid = getpid();
    *out = pipe_ends[0];

    struct sigaction action = {.sa_sigaction = handle_signal,
                               .sa_flags = SA_SIGINFO | SA_RESTART | SA_NOCLDSTOP},
                     earlier;
    sigaction(SIGUSR1, &action, NULL);
    if (sigaction(SIGTERM, &action, &earlier) == 0 && earlier.sa_sigaction != handle_signal)
        earlier_sigterm = earlier;
    if (set == SIGNALS_OF_PROGRAM)
        return STATUS_OK;

    sigaction(SIGINT, &action, NULL);
    if (sigaction(SIGHUP, NULL, &earlier) == 0 && earlier.sa_handler != SIG_IGN) /* honours nohup */
        sigaction(SIGHUP, &action, NULL);
    sigaction(SIGUSR2, &action, NULL);
    if (set == SIGNALS_OF_PARENT) {
        sigaction(SIGQUIT, &action, NULL);
        sigaction(SIGURG, &action, NULL);
        sigaction(SIGCHLD, &action, NULL);
        prctl(PR_SET_CHILD_SUBREAPER, 1);
    }

    sigset_t none; /* process_launch leaves them blocked until here */
    sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &none, NULL);
    return STATUS_OK;
}

void signals_hold_warnings(void)
{
    sigset_t warnings;
    sigemptyset(&warnings);
    sigaddset(&warnings, SIGUSR1);
    sigaddset(&warnings, SIGUSR2);
    sigaddset(&warnings, SIGURG);
    pthread_sigmask(SIG_BLOCK, &warnings, NULL);
}

/* A handler that has been put in place of ours since then stays. */
void signals_release_sigterm(void)
{
    struct sigaction present;
    if (sigaction(SIGTERM, NULL, &present) == 0 && present.sa_sigaction == handle_signal)
        sigaction(SIGTERM, &earlier_sigterm, NULL);
}

void signals_defer_to_parent(void)
{
    deciding_parent = getppid();
}

static void exit_if_parent_wants(int number, siginfo_t *info, void *context)
{
    (void)number, (void)context;
    if (info->si_pid == deciding_parent || getppid() != deciding_parent)
        _exit(0);
}

void signals_obey_only_parent(void)
{
    deciding_parent = getppid();
    struct sigaction action = {.sa_sigaction = exit_if_parent_wants, .sa_flags = SA_SIGINFO | SA_RESTART};
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGUSR1, &action, NULL);
}

static bool is_for_parent_to_decide(struct caught caught)
{
    return deciding_parent && getppid() == deciding_parent && caught.sender != deciding_parent &&
           caught.number != SIGCHLD;
}

int signals_next(int fd, pid_t *sender)
{
    for (struct caught caught; read(fd, &caught, sizeof caught) == sizeof caught;) {
        if (sender)
            *sender = caught.sender;
        if (!is_for_parent_to_decide(caught))
            return caught.number;
        if (caught.number == SIGTERM)
            kill(deciding_parent, SIGTERM);
    }
    return 0;
}

sigset_t signals_block_asynchronous(void)
{
    static const int crashes[] = {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (size_t i = 0; i < COUNT_OF(crashes); i++)
        sigdelset(&blocked, crashes[i]);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    return before;
}

static void ignore_signal(int number)
{
    (void)number;
}

/* Not SIG_IGN, which programs that plugins start would inherit. */
void signals_survive_failed_writes(void)
{
    struct sigaction action = {.sa_handler = ignore_signal, .sa_flags = SA_RESTART};
    sigaction(SIGPIPE, &action, NULL);
    sigaction(SIGXFSZ, &action, NULL);
}

const char *signal_name(int number)
{
#define NAMED(name) [SIG##name] = #name
    static const char *const names[] = {
        NAMED(HUP),   NAMED(INT),    NAMED(QUIT), NAMED(ILL),  NAMED(TRAP), NAMED(ABRT),   NAMED(BUS),
        NAMED(FPE),   NAMED(KILL),   NAMED(USR1), NAMED(SEGV), NAMED(USR2), NAMED(PIPE),   NAMED(ALRM),
        NAMED(TERM),  NAMED(STKFLT), NAMED(CHLD), NAMED(CONT), NAMED(STOP), NAMED(TSTP),   NAMED(TTIN),
        NAMED(TTOU),  NAMED(URG),    NAMED(XCPU), NAMED(XFSZ), NAMED(PROF), NAMED(VTALRM), NAMED(POLL),
        NAMED(WINCH), NAMED(PWR),    NAMED(SYS),
    };
#undef NAMED
    return number > 0 && (size_t)number < COUNT_OF(names) ? names[number] : "RT";
}
