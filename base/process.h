/* Starting processes so that none can outlive its parent unnoticed. */
#pragma once

#include "base/error.h"
#include "base/text.h"

#include <stdbool.h>
#include <sys/types.h>

enum { PROCESS_EXTRA_FD = 3 };

/* What a keeper knows of its ward. It lies in memory that they share with their parent. */
struct ward {
    pid_t pid;
    bool has_ended;
    int wait_status;
};

struct launch {
    const char *const *arguments;   /* the program first, which is looked for on its PATH; NULL last */
    const char *const *environment; /* NAME=VALUE on top of ours, where a later one wins; NULL last */
    const char *folder;             /* to run in; NULL for ours */
    int output, errors;             /* become its stdout and stderr */
    int extra;                      /* becomes its PROCESS_EXTRA_FD, unless 0 */
    int orphan_signal;              /* what it gets when the launching thread ends */
    bool is_foreign;                /* it will not call signals_catch */

    /* If set, our child is a keeper, and the program is the keeper's. A keeper passes SIGTERM on, and answers
     * SIGHUP, or our death, with SIGKILL. It exits once the program and all its descendants are gone, and
     * kills those that outlive the program. */
    struct ward *ward;
};

/* The child leads a process group of its own, so a terminal's Ctrl-C reaches only us. Unless it is foreign it
 * starts with signals blocked, so one that is sent early waits for its signals_catch. */
enum status process_launch(const struct launch *launch, pid_t *out, struct error *err);

/* Kills and reaps every descendant. Needs signals_catch with `children`. */
void process_kill_descendants(void);

/* As "was killed by signal 9 (SIGKILL)" or "exited with status 3". */
struct phrase phrase_wait_status(int wait_status);
