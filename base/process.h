/* Starting processes so that none can outlive its parent unnoticed. */
#pragma once

#include "base/error.h"
#include "base/text.h"

#include <stdbool.h>
#include <sys/types.h>

enum { PROCESS_EXTRA_FD = 3 };

struct launch {
    const char *const *arguments;   /* the program's path first, NULL last */
    const char *const *environment; /* NAME=VALUE on top of ours, NULL last */
    int output;                     /* becomes its stdout and stderr */
    int extra;                      /* becomes its PROCESS_EXTRA_FD, unless 0 */
    int orphan_signal;              /* what it gets when the launching thread ends */
};

/* The child leads a process group of its own, so a terminal's Ctrl-C reaches only us. It
 * inherits our blocked signals, so one sent early waits for its process_catch_signals. */
enum status process_launch(const struct launch *launch, pid_t *out, struct error *err);

/* Blocks SIGINT, SIGTERM, SIGHUP and, with `children`, SIGCHLD, and returns a descriptor that
 * reads them. With `children` our orphaned descendants also become our children. Call it before
 * any thread starts, since threads inherit the mask. */
enum status process_catch_signals(bool children, int *out, struct error *err);

/* The next signal caught, or 0. `sender` may be NULL. */
int process_next_signal(int fd, pid_t *sender);

/* Kills and reaps every descendant. Needs process_catch_signals with `children`. */
void process_kill_descendants(void);

/* As "was killed by signal 9 (SIGKILL)" or "exited with status 3". */
struct phrase phrase_wait_status(int wait_status);
