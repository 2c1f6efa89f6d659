#include "worker/actor/activity.h"

#include "base/clock.h"
#include "base/folder.h"
#include "base/procfs.h"
#include "base/thread.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

/* Heartbeats, and libraries' own threads, use a little of both. */
enum { COMPUTING_PERCENT = 5, TRANSFER_BYTES_PER_SECOND = 16 << 10 };

static int64_t cpu_nanoseconds(clockid_t clock)
{
    struct timespec used = {0};
    clock_gettime(clock, &used);
    return used.tv_sec * INT64_C(1000000000) + used.tv_nsec;
}

static int64_t bytes_over_tcp(void)
{
    int64_t bytes = 0;
    struct strings descriptors = {0};
    folder_list("/proc/self/fd", "*", &descriptors);
    for (size_t i = 0; i < descriptors.count; i++) {
        struct tcp_info info = {0};
        int fd = (int)strtol(descriptors.items[i], NULL, 10);
        if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0)
            bytes += (int64_t)(info.tcpi_bytes_received + info.tcpi_bytes_acked);
    }
    strings_free(&descriptors);
    return bytes;
}

/* Reading /proc is work too, so what this thread has used is left out. */
static struct activity_meter sample(pid_t thread)
{
    struct activity_meter now = {.measured_at = clock_milliseconds()};
    struct process_list descendants = procfs_list_descendants(&(pid_t){getpid()}, 1);
    for (size_t i = 0; i < descendants.count; i++) {
        clockid_t clock;
        if (clock_getcpuclockid(descendants.items[i].pid, &clock) == 0)
            now.cpu_ns += cpu_nanoseconds(clock);
        now.bytes += procfs_bytes_moved(descendants.items[i].pid, 0);
    }
    free(descendants.items);

    now.own_bytes = now.bytes + procfs_bytes_moved(getpid(), thread);
    now.bytes -= procfs_bytes_moved(getpid(), thread_id());
    now.bytes += procfs_bytes_moved(getpid(), 0) + bytes_over_tcp();
    now.cpu_ns += cpu_nanoseconds(CLOCK_PROCESS_CPUTIME_ID) - cpu_nanoseconds(CLOCK_THREAD_CPUTIME_ID);
    return now;
}

/* A count falls when a connection closes or a child ends, which is a sign of life too. */
static Activity classify(const struct activity_meter *then, const struct activity_meter *now, bool is_waiting)
{
    int64_t milliseconds = now->measured_at - then->measured_at;
    if (llabs(now->bytes - then->bytes) * 1000 > TRANSFER_BYTES_PER_SECOND * milliseconds)
        return ACTIVITY__ACTIVITY_TRANSFERRING;
    if (is_waiting)
        return ACTIVITY__ACTIVITY_WAITING;

    bool computes = (now->cpu_ns - then->cpu_ns) * 100 > COMPUTING_PERCENT * milliseconds * 1000000;
    return computes || now->own_bytes != then->own_bytes ? ACTIVITY__ACTIVITY_COMPUTING
                                                         : ACTIVITY__ACTIVITY_IDLE;
}

void activity_measure(struct activity_meter *meter, pid_t thread, ActorReport *heartbeat)
{
    if (heartbeat->activity == ACTIVITY__ACTIVITY_DONE)
        return;

    /* The thread turns the event loop itself only to exchange something with the scheduler. */
    if (thread == thread_id()) {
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
