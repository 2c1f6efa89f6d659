#include "worker/train/profile.h"

#include "base/clock.h"
#include "base/fault.h"
#include "rpc/proto/message.h"

const char *phase_name(enum phase phase)
{
    static const char *const names[PHASE_COUNT] = {"between",   "data",       "forward",    "backward",
                                                   "reduce",    "vote",       "update",     "gather",
                                                   "callbacks", "validation", "checkpoint", "regroup"};
    return names[phase];
}

void profile_begin_step(struct profile *profile, int64_t step)
{
    profile->steps++;
    profile->step = step;
    FAULT_STEP(step);
}

void profile_enter(struct profile *profile, enum phase phase)
{
    int64_t now = clock_nanoseconds();
    atomic_fetch_add_explicit(&profile->nanoseconds[profile->phase], now - profile->entered,
                              memory_order_relaxed);
    if (profile->trace.actor && profile->phase != PHASE_BETWEEN)
        trace_add(&profile->trace, phase_name(profile->phase), profile->step, profile->entered, now);
    atomic_store_explicit(&profile->entered, now, memory_order_relaxed);
    atomic_store_explicit(&profile->phase, phase, memory_order_relaxed);
    FAULT_POINT(phase_name(phase));
}

ProfileRecord *profile_summarize(const struct profile *profile)
{
    ProfileRecord *summary = message_create(&profile_record__descriptor);
    summary->steps = profile->steps;
    for (enum phase phase = PHASE_DATA; phase <= PHASE_CALLBACKS; phase++) {
        PhaseRecord *record = *MESSAGE_APPEND(summary, phases) = message_create(&phase_record__descriptor);
        record->name = string_copy(phase_name(phase));
        record->seconds = (double)profile->nanoseconds[phase] / 1e9;
    }
    return summary;
}

void profile_publish(const struct profile *profile, size_t rank, struct actor *actor)
{
    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_PROFILE;
    record.profile = profile_summarize(profile);
    record.profile->rank = (int64_t)rank;
    record.time = clock_unix_microseconds();
    actor_publish(actor, &record);
    message_free(record.profile);
}
