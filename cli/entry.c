#include "cli/entry.h"

#include "base/signals.h"
#include "worker/device/cpu/blas.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

/* The Python package gives its process id, so that the command cannot outlive it. */
static void tie_to_caller(void)
{
    const char *caller = getenv("TROUPE_CALLER");
    if (caller && prctl(PR_SET_PDEATHSIG, SIGTERM) == 0 && getppid() != strtol(caller, NULL, 10))
        raise(SIGTERM);
    unsetenv("TROUPE_CALLER");
}

void process_enter(void)
{
    for (int fd;
         (fd = open("/dev/null", O_RDWR)) >= 0;) { /* a closed stdout must not become some other file */
        if (fd > STDERR_FILENO) {
            close(fd);
            break;
        }
    }
    signals_survive_failed_writes();
    tie_to_caller();
    blas_start();

    struct rlimit files; /* a worker has a socket for each peer, and the scheduler one for each worker */
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

int process_leave(enum status status, struct error *err)
{
    if (status == STATUS_OK && fflush(stdout) != 0)
        status = error_set_errno(err, STATUS_FAILED, "write to standard output");
    if (status == STATUS_OK && ferror(stdout))
        status = error_set(err, STATUS_FAILED, "write to standard output: not all of it was taken");
    if (status != STATUS_OK && err->message[0])
        fprintf(stderr, "troupe: %s\n", err->message);
    return status == STATUS_OK ? 0 : status == STATUS_INVALID ? 2 : status == STATUS_INTERRUPTED ? 130 : 1;
}
