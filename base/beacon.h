/* Waiting for another thread or process: spin briefly, then sleep on a futex.
 *
 *     for (unsigned seen = beacon_read(b); !condition; seen = beacon_read(b))
 *         beacon_wait(b, seen, spin);
 *
 * Whoever makes the condition true then calls beacon_flash. A zeroed beacon is ready, and may lie
 * in shared memory. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

struct beacon {
    _Alignas(64) atomic_uint flashes;
    atomic_uint sleepers;
};

static inline unsigned beacon_read(struct beacon *beacon)
{
    return atomic_load(&beacon->flashes);
}

/* Returns once the beacon has flashed since `seen` was read. */
void beacon_wait(struct beacon *beacon, unsigned seen, int64_t spin_nanoseconds);

void beacon_flash(struct beacon *beacon);

/* How long to spin when `threads` want to run on this machine: not at all if they outnumber its cores. */
int64_t beacon_spin_for(int threads);
