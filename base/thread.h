/* What glibc 2.28, the oldest that troupe runs on, lacks for threads. */
#pragma once

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

static inline pid_t thread_id(void)
{
    return (pid_t)syscall(SYS_gettid);
}

static inline void thread_signal(pid_t thread, int number)
{
    syscall(SYS_tgkill, getpid(), thread, number);
}

/* The deadlines of its timed waits are on the clock of base/clock.h. */
static inline void condition_init_monotonic(pthread_cond_t *condition)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}
