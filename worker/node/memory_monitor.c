#include "worker/node/memory_monitor.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/procfs.h"
#include "base/supervisor.h"
#include "base/thread.h"

#include <stdlib.h>

enum { PERIOD_MS = 250 };

static int64_t sum_below(const struct process_list *processes, pid_t supervisor, int64_t (*measure)(pid_t))
{
    int64_t sum = 0;
    for (size_t i = 0; i < processes->count; i++)
        if (process_descends(processes, &processes->items[i], supervisor))
            sum += measure(processes->items[i].pid);
    return sum;
}

/* Forked processes, such as a data loader's, share most of their pages. */
static int64_t measure(const struct process_list *processes, pid_t supervisor, int64_t limit)
{
    int64_t at_most = sum_below(processes, supervisor, procfs_resident_memory);
    return at_most <= limit ? at_most : sum_below(processes, supervisor, procfs_proportional_memory);
}

static struct memory_watch *find(const struct memory_monitor *monitor, pid_t supervisor)
{
    struct memory_watch *watch = monitor->watches;
    while (watch && watch->supervisor != supervisor)
        watch = watch->next;
    return watch;
}

/* The lock is let go while it measures, so any watch may be gone after that. */
static void check_all(struct memory_monitor *monitor)
{
    pid_t *supervisors = NULL;
    size_t count = 0;
    for (const struct memory_watch *watch = monitor->watches; watch; watch = watch->next)
        *APPEND(supervisors, count) = watch->supervisor;
    pthread_mutex_unlock(&monitor->lock);
    struct process_list processes = procfs_list_descendants(supervisors, count);
    pthread_mutex_lock(&monitor->lock);

    for (size_t i = 0; i < count; i++) {
        struct memory_watch *watch = find(monitor, supervisors[i]);
        int64_t limit = watch ? watch->limit : INT64_MAX;
        pthread_mutex_unlock(&monitor->lock);
        int64_t used = measure(&processes, supervisors[i], limit);
        pthread_mutex_lock(&monitor->lock);

        if (used > limit && (watch = find(monitor, supervisors[i])) && !watch->excess) {
            watch->excess = used;
            kill(watch->supervisor, PROCESS_KILL_ALL);
        }
    }
    free(processes.items);
    free(supervisors);
}

static void *run(void *context)
{
    struct memory_monitor *monitor = context;
    pthread_mutex_lock(&monitor->lock);
    while (!monitor->is_quitting) {
        int64_t until = clock_milliseconds() + PERIOD_MS;
        pthread_cond_timedwait(&monitor->woken, &monitor->lock,
                               &(struct timespec){until / 1000, until % 1000 * 1000000});
        if (monitor->watches)
            check_all(monitor);
    }
    pthread_mutex_unlock(&monitor->lock);
    return NULL;
}

void memory_monitor_add(struct memory_monitor *monitor, struct memory_watch *watch, pid_t supervisor,
                        int64_t limit)
{
    if (!monitor->is_running) {
        pthread_mutex_init(&monitor->lock, NULL);
        condition_init_monotonic(&monitor->woken);
        if (pthread_create(&monitor->thread, NULL, run, monitor) != 0)
            return; /* the next worker tries again */
        monitor->is_running = true;
    }

    pthread_mutex_lock(&monitor->lock);
    *watch = (struct memory_watch){monitor, monitor->watches, supervisor, .limit = limit};
    monitor->watches = watch;
    pthread_mutex_unlock(&monitor->lock);
}

void memory_watch_remove(struct memory_watch *watch)
{
    struct memory_monitor *monitor = watch->monitor;
    if (!monitor)
        return;

    pthread_mutex_lock(&monitor->lock);
    struct memory_watch **link = &monitor->watches;
    while (*link != watch)
        link = &(*link)->next;
    *link = watch->next;
    pthread_mutex_unlock(&monitor->lock);
}

void memory_monitor_stop(struct memory_monitor *monitor)
{
    if (!monitor->is_running)
        return;

    pthread_mutex_lock(&monitor->lock);
    monitor->is_quitting = true;
    pthread_cond_signal(&monitor->woken);
    pthread_mutex_unlock(&monitor->lock);
    pthread_join(monitor->thread, NULL);
}
