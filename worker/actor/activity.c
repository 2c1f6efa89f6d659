#include "worker/actor/activity.h"

#include "base/clock.h"

#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

/* Heartbeats, and libraries' own threads, use a little of both. */
enum { COMPUTING_PERCENT = 5, TRANSFER_BYTES_PER_SECOND = 16 << 10 };

static void add(struct process_usage *sum, struct process_usage part)
{
    sum->cpu_ms += part.cpu_ms;
    sum->bytes += part.bytes;
}

static struct process_usage usage_of_descendants(void)
{
    struct process_usage sum = {0};
    struct process_list descendants = procfs_list_descendants(&(pid_t){getpid()}, 1);
    for (size_t i = 0; i < descendants.count; i++)
        add(&sum, procfs_usage(descendants.items[i].pid, 0));
    free(descendants.items);
    return sum;
}

/* Reading /proc is work too, so what this thread has used is left out. */
static struct activity_meter sample(pid_t thread)
{
    struct activity_meter now = {.measured_at = clock_milliseconds(), .all = usage_of_descendants()};
    struct process_usage measuring = procfs_usage(getpid(), gettid());
    now.own_bytes = now.all.bytes + procfs_usage(getpid(), thread).bytes;
    add(&now.all, procfs_usage(getpid(), 0));
    add(&now.all, (struct process_usage){-measuring.cpu_ms, -measuring.bytes});
    return now;
}

static Activity classify(const struct activity_meter *then, const struct activity_meter *now, bool is_waiting)
{
    int64_t milliseconds = now->measured_at - then->measured_at;
    if ((now->all.bytes - then->all.bytes) * 1000 > TRANSFER_BYTES_PER_SECOND * milliseconds)
        return ACTIVITY__ACTIVITY_TRANSFERRING;
    if (is_waiting)
        return ACTIVITY__ACTIVITY_WAITING;

    bool computes = (now->all.cpu_ms - then->all.cpu_ms) * 100 > COMPUTING_PERCENT * milliseconds;
    return computes || now->own_bytes != then->own_bytes ? ACTIVITY__ACTIVITY_COMPUTING
                                                         : ACTIVITY__ACTIVITY_IDLE;
}

void activity_measure(struct activity_meter *meter, pid_t thread, ActorReport *heartbeat)
{
    if (thread ==
        gettid()) { /* it turns the event loop itself only to exchange something with the scheduler */
        heartbeat->activity = ACTIVITY__ACTIVITY_TRANSFERRING;
        return;
    }

    bool is_waiting = heartbeat->activity == ACTIVITY__ACTIVITY_WAITING;
    struct activity_meter now =
        heartbeat->progress == meter->progress ? sample(thread) : (struct activity_meter){0};
    if (now.measured_at && meter->measured_at)
        heartbeat->activity = classify(meter, &now, is_waiting);
    else if (!is_waiting)
        heartbeat->activity = ACTIVITY__ACTIVITY_COMPUTING;

    *meter = now;
    meter->progress = heartbeat->progress;
}
