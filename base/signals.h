/* Signals as something to read, for an event loop. They are caught by a handler rather than blocked, so
 * the threads of libraries and the children of plugins are unaffected. */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <sys/types.h>

/* The second has the first's too. */
enum signal_set {
    SIGNALS_OF_SERVICE, /* SIGINT, SIGTERM, SIGHUP, and SIGUSR1 and SIGUSR2, with which batch systems warn */
    SIGNALS_OF_PARENT,  /* SIGQUIT and SIGCHLD. Our orphaned descendants also become our children. */
};

/* From now on those signals make *out readable. Once in a process. */
enum status signals_catch(enum signal_set set, int *out, struct error *err);

/* The next signal caught, or 0. `sender` may be NULL. */
int signals_next(int fd, pid_t *sender);

/* For a helper whose parent decides when it stops. A signal to every process of a job reaches the parent too,
 * so we drop those of other senders for as long as it lives, and pass on only their SIGTERM to it. */
void signals_defer_to_parent(void);

/* Has a lost peer, or a file that is too large, be an error and not the end of the process. */
void signals_survive_failed_writes(void);
