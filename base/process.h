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

/* The child leads a process group of its own, so a terminal's Ctrl-C reaches only us. It starts with
 * signals blocked, so one that is sent early waits for its signals_catch. */
enum status process_launch(const struct launch *launch, pid_t *out, struct error *err);

/* Kills and reaps every descendant. Needs signals_catch with `children`. */
void process_kill_descendants(void);

/* As "was killed by signal 9 (SIGKILL)" or "exited with status 3". */
struct phrase phrase_wait_status(int wait_status);
