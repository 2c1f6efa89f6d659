#include "base/event_count.h"

#include "base/clock.h"
#include "base/machine.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Waking an idle core costs tens of microseconds, and more in a virtual machine. */
enum { SPIN_NANOSECONDS = 2000000, PAUSES_PER_YIELD = 32 };

static void cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

void event_count_wait(struct event_count *event_count, unsigned seen, int64_t spin_nanoseconds)
{
    for (int64_t until = clock_nanoseconds() + spin_nanoseconds; clock_nanoseconds() < until;) {
        for (int i = 0; i < PAUSES_PER_YIELD; i++) {
            if (event_count_read(event_count) != seen)
                return;
            cpu_relax();
        }
        sched_yield(); /* whoever we wait for may need this core */
    }

    atomic_fetch_add(&event_count->waiters, 1);
    while (event_count_read(event_count) == seen)
        syscall(SYS_futex, &event_count->count, FUTEX_WAIT, seen, NULL, NULL, 0);
    atomic_fetch_sub(&event_count->waiters, 1);
}

void event_count_notify(struct event_count *event_count)
{
    atomic_fetch_add(&event_count->count, 1);
    if (atomic_load(&event_count->waiters) > 0)
        syscall(SYS_futex, &event_count->count, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

int64_t event_count_spin_time(int threads)
{
    return threads <= machine_cores() ? SPIN_NANOSECONDS : 0;
}
