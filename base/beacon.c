#include "base/beacon.h"

#include "base/clock.h"
#include "base/machine.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Waking an idle core costs tens of microseconds, and more in a virtual machine. */
enum { SPIN_NANOSECONDS = 2000000, PAUSES_PER_YIELD = 32 };

static void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

void beacon_wait(struct beacon *beacon, unsigned seen, int64_t spin_nanoseconds)
{
    for (int64_t until = clock_nanoseconds() + spin_nanoseconds; clock_nanoseconds() < until;) {
        for (int i = 0; i < PAUSES_PER_YIELD; i++) {
            if (beacon_read(beacon) != seen)
                return;
            relax();
        }
        sched_yield(); /* whoever we wait for may need this core */
    }

    atomic_fetch_add(&beacon->sleepers, 1);
    while (beacon_read(beacon) == seen)
        syscall(SYS_futex, &beacon->flashes, FUTEX_WAIT, seen, NULL, NULL, 0);
    atomic_fetch_sub(&beacon->sleepers, 1);
}

void beacon_flash(struct beacon *beacon)
{
    atomic_fetch_add(&beacon->flashes, 1);
    if (atomic_load(&beacon->sleepers) > 0)
        syscall(SYS_futex, &beacon->flashes, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

int64_t beacon_spin_for(int threads)
{
    return threads <= machine_cores() ? SPIN_NANOSECONDS : 0;
}
