/* Signals as something to read, for an event loop. They are caught by a handler rather than blocked, so
 * the threads of libraries and the children of plugins are unaffected. */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <sys/types.h>

/* From now on SIGINT, SIGTERM, SIGHUP and, with `children`, SIGCHLD make *out readable. With `children`
 * our orphaned descendants also become our children. Once in a process. */
enum status signals_catch(bool children, int *out, struct error *err);

/* The next signal caught, or 0. `sender` may be NULL. */
int signals_next(int fd, pid_t *sender);

/* Has a lost peer, or a file that is too large, be an error and not the end of the process. */
void signals_survive_failed_writes(void);
