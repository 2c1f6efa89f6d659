#include "worker/elastic/watchdog.h"

#include "base/clock.h"
#include "base/crash_context.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void report_stuck(const struct profile *profile, enum phase phase, int64_t nanoseconds,
                         ActorReport *heartbeat)
{
    struct text stuck = {0};
    text_printf(&stuck, "in the phase %s of step %" PRId64 ", for %.0fs", phase_name(phase), profile->step,
                (double)nanoseconds / 1e9);
    crash_context_describe(crash_context_own(), &stuck);
    heartbeat->kind_case = ACTOR_REPORT__KIND_STUCK;
    heartbeat->stuck = stuck.data;
}

void watchdog_check(struct rendezvous *rendezvous, const struct profile *profile, int64_t timeout_ms,
                    ActorReport *heartbeat)
{
    enum phase phase = profile->phase;
    int64_t now = clock_nanoseconds(), spent = now - profile->entered, timeout = timeout_ms * 1000000;
    struct rendezvous_activity activity = rendezvous_observe(rendezvous);

    /* On a GPU, the host spends those phases waiting for its own kernels too. */
    bool is_collective = (phase == PHASE_REDUCE || phase == PHASE_VOTE || phase == PHASE_GATHER) &&
                         rendezvous->device->ops->is_host;
    bool is_waiting = activity.is_waiting;
    bool is_overdue = activity.is_training && spent > timeout / 2;
    if (is_overdue && (is_collective || is_waiting) && activity.aborted_at &&
        now - activity.aborted_at > timeout) {
        fprintf(stderr, "troupe: a collective did not return when it was aborted, so this worker ends\n");
        _exit(EXIT_FAILURE);
    }

    heartbeat->progress += (uint64_t)profile->entered;
    heartbeat->activity = is_waiting ? ACTIVITY__ACTIVITY_WAITING : heartbeat->activity;
    heartbeat->work = profile_work_done(profile);
    heartbeat->profile = phase_totals_summarize(&profile->recent);
    if (is_overdue && !is_waiting)
        report_stuck(profile, phase, spent, heartbeat);
}
