/* Holds workers to their resources.memory. A thread measures each with all its descendants, several times a
 * second, and kills one that is over. The agent's thread calls these. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* A zeroed one is ready. Its thread starts with the first watch. */
struct memory_monitor {
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t woken;
    bool is_running, is_quitting;
    struct memory_watch *watches;
};

struct memory_watch {
    struct memory_monitor *monitor; /* NULL unless it has been added */
    struct memory_watch *next;
    pid_t supervisor;
    int64_t limit;
    _Atomic int64_t excess; /* what it used when it was killed; 0 if it was not */
};

void memory_monitor_add(struct memory_monitor *monitor, struct memory_watch *watch, pid_t supervisor,
                        int64_t limit);

/* As soon as the supervisor has been reaped. Accepts a zeroed one. */
void memory_watch_remove(struct memory_watch *watch);

void memory_monitor_stop(struct memory_monitor *monitor);
