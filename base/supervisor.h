/* A supervisor is a small process between a parent and the program that it launches. It adopts the program's
 * orphans, so that no descendant can outlive the program or the parent.
 *
 * - It passes the parent's signals on to the program's whole process group.
 * - It sends the parent SIGCHLD when the program has ended.
 * - A batch system sends SIGTERM or SIGUSR1 to every process of a job, and the order to stop comes a moment
 *   later. So if we have got one too, we put off telling of an external program's end. A command that saves
 *   and exits at the signal has not finished, and a shell that dies of it leaves its program to save.
 * - It kills all its descendants on PROCESS_KILL_ALL, when the parent dies, or when a program that is not
 *   external ends. It exits once they are gone. */
#pragma once

#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#define PROCESS_KILL_ALL SIGRTMIN

/* What a supervisor knows of its program. It lies in memory that the supervisor shares with the parent. */
struct supervised {
    pid_t pid;
    atomic_bool has_ended;
    int wait_status;
    int64_t end_time; /* Unix microseconds */

    /* From the parent. */
    int64_t stop_timeout_ms; /* the longest that its end is put off */
    bool is_in_batch_job;    /* so the program may have got a signal that is still on its way to us */
    atomic_bool is_told_to_stop;
};

/* For process_launch: the supervisor's main loop. It runs after a fork with all signals blocked, and so makes
 * only async-signal-safe calls. */
_Noreturn void supervisor_run(struct supervised *supervised, pid_t parent, pid_t child, bool is_external);

/* Kills and reaps every descendant of this process, which must be a subreaper: see SIGNALS_OF_PARENT. */
void process_kill_descendants(void);
