/* Signals as something to read, for an event loop. They are caught by a handler rather than blocked, so
 * the threads and children of plugins are unaffected. */
#pragma once

#include "base/error.h"

#include <signal.h>
#include <stdbool.h>
#include <sys/types.h>

/* Each includes those before it. */
enum signal_set {
    SIGNALS_OF_PROGRAM, /* SIGTERM and SIGUSR1, in a process whose other signals are its own business */
    SIGNALS_OF_SERVICE, /* SIGINT, SIGTERM, SIGHUP, and SIGUSR1 and SIGUSR2, with which batch systems warn */
    SIGNALS_OF_PARENT,  /* SIGQUIT, SIGURG and SIGCHLD. Our orphaned descendants also become our children. */
};

/* From now on those signals make *out readable. Every call in a process gives the same descriptor. */
enum status signals_catch(enum signal_set set, int *out, struct error *err);

/* SIGUSR1, SIGUSR2 and SIGURG wait for signals_catch, and do not end the process meanwhile. */
void signals_hold_warnings(void);

/* Gives SIGTERM back the handler that it had before signals_catch. */
void signals_release_sigterm(void);

/* The next signal caught, or 0. `sender` may be NULL. */
int signals_next(int fd, pid_t *sender);

/* For a helper process whose parent decides when it stops. A signal to every process of a job reaches the
 * parent too. So while the parent lives, the helper drops signals from other senders, except that it forwards
 * their SIGTERM to the parent. */
void signals_defer_to_parent(void);

/* The same for a process with no event loop. While the parent lives, only its own SIGTERM or SIGUSR1 ends us,
 * with status 0. */
void signals_obey_only_parent(void);

/* Blocks all signals but those of a crash, in this thread and so in each that it starts. Returns the earlier
 * mask, for pthread_sigmask to restore. */
sigset_t signals_block_asynchronous(void);

/* Makes SIGPIPE and SIGXFSZ harmless, so a write to a lost peer or past the size limit only returns an
 * error. */
void signals_survive_failed_writes(void);

/* As "KILL". Safe in a signal handler. */
const char *signal_name(int number);

/* The signal that an exit code stands for, or 0. A shell reports its child's death in that way, and so does a
 * node. */
static inline int exit_signal(int exit_code)
{
    return exit_code > 128 && exit_code <= 192 ? exit_code - 128 : 0;
}
