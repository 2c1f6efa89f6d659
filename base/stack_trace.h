/* The stack of one of this process's threads, with the names of its functions. */
#pragma once

#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/types.h>

/* A handler that it had before is called too, so that an interpreter can print its own stack. */
#define STACK_TRACE_SIGNAL (SIGRTMIN + 7)

/* To stderr, from another thread. That one is left waiting in a signal's handler, so the process must end. */
void stack_trace_print(pid_t thread);

/* The same for addresses in any process, the innermost first. `maps` is its /proc/PID/maps. */
void stack_trace_print_addresses(FILE *maps, const uintptr_t *addresses, size_t count);
