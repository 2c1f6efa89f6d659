#include "worker/telemetry/profile.h"

#include "base/clock.h"
#include "base/fault.h"
#include "rpc/proto/message.h"
#include "worker/collective/collective.h"

const char *phase_name(enum phase phase)
{
    static const char *const names[PHASE_COUNT] = {"between",   "data",       "forward",    "backward",
                                                   "reduce",    "vote",       "update",     "gather",
                                                   "callbacks", "validation", "checkpoint", "regroup"};
    return names[phase];
}

void profile_begin_step(struct profile *profile, int64_t step)
{
    profile->whole.steps++;
    profile->recent.steps++;
    profile->step = step;
    FAULT_STEP(step);
}

/* Time spent on other workers is not a worker's own, or a straggler would look like the rest. */
static enum phase phase_of_waits(enum phase phase)
{
    return phase == PHASE_BACKWARD ? PHASE_REDUCE : phase == PHASE_CALLBACKS ? PHASE_VOTE : phase;
}

static void count(struct profile *profile, enum phase phase, int64_t nanoseconds)
{
    profile->whole.nanoseconds[phase] += nanoseconds;
    profile->recent.nanoseconds[phase] += nanoseconds;
}

void profile_enter(struct profile *profile, enum phase phase)
{
    int64_t now = clock_nanoseconds();
    int64_t all_waits = collective_nanoseconds(), waited = all_waits - profile->waits_before;
    profile->waits_before = all_waits;
    if (phase == PHASE_BACKWARD && profile->phase == PHASE_FORWARD)
        profile->passes++;
    count(profile, profile->phase, now - profile->entered - waited);
    count(profile, phase_of_waits(profile->phase), waited);
    if (profile->trace.actor && profile->phase != PHASE_BETWEEN)
        trace_add(&profile->trace, phase_name(profile->phase), profile->step, profile->entered, now);
    atomic_store_explicit(&profile->entered, now, memory_order_relaxed);
    atomic_store_explicit(&profile->phase, phase, memory_order_relaxed);
    FAULT_POINT(phase_name(phase));
}

void profile_begin_generation(struct profile *profile)
{
    profile_enter(profile, PHASE_REGROUP);
    profile->recent.steps = 0;
    for (enum phase phase = 0; phase < PHASE_COUNT; phase++)
        profile->recent.nanoseconds[phase] = 0;
}

ProfileRecord *phase_totals_summarize(const struct phase_totals *totals)
{
    ProfileRecord *summary = message_create(&profile_record__descriptor);
    summary->steps = totals->steps;
    for (enum phase phase = PHASE_DATA; phase <= PHASE_CALLBACKS; phase++) {
        PhaseRecord *record = *MESSAGE_APPEND(summary, phases) = message_create(&phase_record__descriptor);
        record->name = string_copy(phase_name(phase));
        record->seconds = (double)totals->nanoseconds[phase] / 1e9;
    }
    return summary;
}

WorkDone *profile_work_done(const struct profile *profile)
{
    static const enum phase own[] = {PHASE_BETWEEN,  PHASE_DATA,   PHASE_FORWARD,
                                     PHASE_BACKWARD, PHASE_UPDATE, PHASE_CALLBACKS};
    WorkDone *work = message_create(&work_done__descriptor);
    work->steps = profile->whole.steps;
    work->passes = profile->passes;
    for (size_t i = 0; i < COUNT_OF(own); i++)
        work->seconds += (double)profile->whole.nanoseconds[own[i]] / 1e9;
    return work;
}

void profile_publish(const struct profile *profile, size_t rank, struct actor *actor)
{
    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_PROFILE;
    record.profile = phase_totals_summarize(&profile->whole);
    record.profile->rank = (int64_t)rank;
    record.time = clock_unix_microseconds();
    actor_publish(actor, &record);
    message_free(record.profile);
}
