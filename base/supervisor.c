#include "base/supervisor.h"

#include "base/clock.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    STOP_ORDER_MS = 5000, /* from a batch system's signal to the order to stop, if one is coming */
    SIGNAL_SKEW_MS = 250, /* for that signal to reach all the processes of a node */
    POLL_NS = 10 * 1000 * 1000,
};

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

/* A folder of /proc, read without opendir, because a supervisor must not allocate. */
struct listing {
    int fd;
    long length, at;
    _Alignas(struct dirent64) char entries[8192];
};

/* The next name that is a number, or -1 at the end. */
static int listing_next(struct listing *listing)
{
    for (;;) {
        if (listing->at == listing->length) {
            listing->length = syscall(SYS_getdents64, listing->fd, listing->entries, sizeof listing->entries);
            listing->at = 0;
        }
        if (listing->length <= 0)
            return -1;

        const struct dirent64 *entry = (void *)(listing->entries + listing->at);
        listing->at += entry->d_reclen;
        if (entry->d_name[0] >= '0' && entry->d_name[0] <= '9')
            return (int)strtol(entry->d_name, NULL, 10);
    }
}

static void close_all_descriptors(void)
{
    close(STDIN_FILENO); /* so that there is one to spare */
    struct listing listing = {.fd = open("/proc/self/fd", O_RDONLY | O_DIRECTORY)};
    for (int fd; (fd = listing_next(&listing)) >= 0;)
        if (fd != listing.fd)
            close(fd);
    close(listing.fd);
}

/* A child's id cannot be reused until we reap it, so what waitid accepts is safe to signal. Children in
 * `skipped_group` are left alone, and children that are killed are reaped. */
static size_t signal_children(int number, pid_t skipped_group)
{
    siginfo_t info;
    if (waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) != 0)
        return 0;

    size_t count = 0;
    struct listing processes = {.fd = open("/proc", O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
    for (pid_t pid; (pid = listing_next(&processes)) >= 0;) {
        if (waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) != 0 ||
            (skipped_group && getpgid(pid) == skipped_group) || kill(pid, number) != 0)
            continue;
        if (number == SIGKILL)
            waitpid(pid, NULL, 0);
        count++;
    }
    close(processes.fd);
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
    int64_t ended_at;     /* 0 while the program runs */
    int64_t signalled_at; /* by a batch system; 0 if never */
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
        if (dead == supervisor->supervised->pid && !supervisor->ended_at) {
            supervisor->supervised->wait_status = wait_status;
            supervisor->supervised->end_time = clock_unix_microseconds();
            supervisor->ended_at = clock_milliseconds();
        }
    }
    if (supervisor->ended_at && supervisor->group && kill(-supervisor->group, 0) != 0)
        supervisor->group = 0;
    return dead == 0;
}

static bool is_batch_signal(int number)
{
    return number == SIGTERM || number == SIGUSR1;
}

static bool puts_off_end(const struct supervisor *supervisor, bool has_children)
{
    const struct supervised *supervised = supervisor->supervised;
    int64_t waited = clock_milliseconds() - supervisor->ended_at;
    if (supervisor->signalled_at && supervisor->ended_at - supervisor->signalled_at < STOP_ORDER_MS)
        return has_children ? waited < supervised->stop_timeout_ms
                            : waited < STOP_ORDER_MS && !supervised->is_told_to_stop;

    bool may_be_answer =
        WIFEXITED(supervised->wait_status) || is_batch_signal(WTERMSIG(supervised->wait_status));
    return supervised->is_in_batch_job && may_be_answer && waited < SIGNAL_SKEW_MS &&
           !supervised->is_told_to_stop;
}

/* Returns the signal, or -1 if there was none. */
static int await_signal(struct supervisor *supervisor, bool is_brief)
{
    sigset_t all;
    sigfillset(&all);
    siginfo_t from;
    int caught = sigtimedwait(&all, &from, is_brief ? &(struct timespec){.tv_nsec = POLL_NS} : NULL);
    if (caught > 0 && caught != PROCESS_KILL_ALL && from.si_pid == supervisor->parent)
        forward_signal(supervisor, caught);
    else if (is_batch_signal(caught))
        supervisor->signalled_at = clock_milliseconds();
    return caught;
}

void supervisor_run(struct supervised *supervised, pid_t parent, pid_t child, bool is_external)
{
    struct supervisor supervisor = {supervised, parent, .group = child};
    supervised->pid = child;
    set_process_title("troupe-supervisor");
    close_all_descriptors();

    for (int caught = 0; caught != PROCESS_KILL_ALL;) {
        bool has_children = reap_children(&supervisor);
        if (supervisor.ended_at && !supervised->has_ended &&
            !(is_external && puts_off_end(&supervisor, has_children))) {
            supervised->has_ended = true;
            kill(parent, SIGCHLD);
        }
        if (supervised->has_ended && !(is_external && has_children))
            break;
        caught = await_signal(&supervisor, supervisor.ended_at && !supervised->has_ended);
    }

    if (supervisor.group)
        kill(-supervisor.group, SIGKILL);
    if (!supervisor.ended_at && kill(child, SIGKILL) == 0) /* it may have left its group */
        waitpid(child, &supervised->wait_status, 0);
    supervised->has_ended = true;
    process_kill_descendants();
    _exit(0);
}
