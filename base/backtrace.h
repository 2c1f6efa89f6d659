/* Prints the stack when this process crashes. Its heap may be corrupt by then, so the handler only collects
 * addresses, and `troupe _backtrace` names them. One thread only, though any may crash. */
#pragma once

/* These nest. Whichever handler a signal had before then gets it too. */
void backtrace_begin_watching(void);
void backtrace_end_watching(void);

/* For a process with no parent that watches it. It watches from now on, and a plugin that crashes or calls
 * exit ends the process with status 2. */
void backtrace_watch_alone(void);
