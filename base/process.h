/* Starting processes so that none can outlive its parent unnoticed. */
#pragma once

#include "base/account.h"
#include "base/error.h"
#include "base/supervisor.h"
#include "base/text.h"

#include <stdbool.h>
#include <sys/types.h>

enum { PROCESS_EXTRA_FD = 3 };

struct launch {
    /* The program, which is looked for on the PATH, and its arguments. NULL last. */
    const char *const *arguments;

    /* Changes to our environment: NAME=VALUE, or NAME to unset it. A later one wins. NULL last. */
    const char *const *environment;

    const char *folder; /* to run in; NULL for ours */
    int output, errors; /* become its stdout and stderr */
    int extra;          /* a descriptor that becomes its PROCESS_EXTRA_FD, unless 0 */
    int orphan_signal;  /* the signal that it gets when the launching thread ends */
    bool is_external;   /* it is not troupe, so it will not call signals_catch */
    bool shares_input;  /* it gets our stdin, and not /dev/null */

    const struct account *account; /* to run as, and then what it creates is private; NULL for ours */

    /* If set, our child is a supervisor, which starts the program and reports on it here. An external program
     * then leads a session, so it can read a terminal that is not its own. */
    struct supervised *supervised;
};

/* The child leads a process group of its own, so a terminal's Ctrl-C reaches only us. Unless it is external
 * it starts with signals blocked, so a signal that is sent early waits for its signals_catch. */
enum status process_launch(const struct launch *launch, pid_t *out, struct error *err);

/* Our environment, with changes as in struct launch. The caller frees the list, which borrows its strings. */
const char **process_environment(const char *const *overrides);

/* Runs a program to its end in that folder, and appends its stdout. It must exit with 0. */
enum status process_capture(const char *const *arguments, const char *folder, struct text *output,
                            struct error *err);

/* As "was killed by signal 9 (SIGKILL)" or "exited with status 3". */
struct short_string format_wait_status(int wait_status);
