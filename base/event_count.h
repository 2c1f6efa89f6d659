/* An event count, for waiting on another thread or process: spin briefly, then sleep on a futex.
 *
 *     for (unsigned seen = event_count_read(e); !condition; seen = event_count_read(e))
 *         event_count_wait(e, seen, spin);
 *
 * Whoever makes the condition true then calls event_count_notify. A zeroed event count is ready, and may lie
 * in shared memory. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

struct event_count {
    _Alignas(64) atomic_uint count;
    atomic_uint waiters;
};

static inline unsigned event_count_read(struct event_count *event_count)
{
    return atomic_load(&event_count->count);
}

/* Returns once there has been a notification since `seen` was read. */
void event_count_wait(struct event_count *event_count, unsigned seen, int64_t spin_nanoseconds);

void event_count_notify(struct event_count *event_count);

/* How long to spin when `threads` want to run on this machine: not at all if they outnumber its cores. */
int64_t event_count_spin_time(int threads);
